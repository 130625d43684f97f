# Examples to adapt. `max by` keeps several replicas of the API from raising one alert each.
groups:
  - name: tinsmith
    rules:
      - alert: TinsmithDown
        expr: up{job="tinsmith"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The API or its database does not answer, or the key has ended."}
      - alert: TinsmithModelWithoutWorker
        expr: max by (model) (tinsmith_model_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No worker can take this model's work."}
      - alert: TinsmithRunsStuck
        expr: max by (model) (tinsmith_runs{state="stuck"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Runs cannot go on. The dashboard says what each waits for."}
      - alert: TinsmithSamplesStuck
        expr: max by (model) (tinsmith_stuck_samples) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Samples cannot go on. The dashboard says what they wait for."}
      - alert: TinsmithQueueSlow
        expr: max by (model) (tinsmith_queue_wait_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "An operation or a sample has been in the queue for over ten minutes. Add workers."}
      - alert: TinsmithWorkersDying
        expr: max by (model) (tinsmith_recent_worker_deaths) >= 3
        labels: {severity: warning}
        annotations: {summary: "Three workers have died within an hour. Memory may be short."}
      - alert: TinsmithWorkerSilent
        expr: max by (model) (tinsmith_workers{state="silent"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A worker has stopped reporting. If it is frozen, kill it, and its runs recover."}
      - alert: TinsmithPassHung
        expr: max by (model) (tinsmith_worker_pass_seconds) > 600
        labels: {severity: critical}
        annotations: {summary: "A worker has been in one pass for ten minutes. Kill it, and its runs recover."}
      - alert: TinsmithKvCacheFull
        expr: max by (model) (tinsmith_worker_kv_active_tokens / tinsmith_worker_kv_limit_tokens) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Samples wait for the KV cache. Raise --kv-cache-tokens, or add workers."}
      - alert: TinsmithOperationsFailing
        expr: max by (model) (tinsmith_recent_failures) > 20
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Operations keep failing, by a client's fault or a worker's. The dashboard has the errors."}
      - alert: TinsmithSamplesFailing
        expr: max by (model) (tinsmith_recent_sample_failures{state="failed"}) > 0
        labels: {severity: warning}
        annotations: {summary: "The service accepted samples and could not finish them. The dashboard lists them."}
      - alert: TinsmithSamplesRefused
        expr: max by (model) (tinsmith_recent_sample_failures{state="refused"}) > 20
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A client keeps sending bad samples, or is out of quota. The dashboard names its tenant."}
      - alert: TinsmithDiskFull
        expr: max(tinsmith_disk_full) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Work waits for room on the home's disk. Delete runs or checkpoints, or enlarge it."}
      - alert: TinsmithInternalErrors
        # Tinker's protocol answers a fault of the service with 424.
        expr: sum(rate(tinsmith_calls_total{status=~"500|424|INTERNAL"}[5m])) / sum(rate(tinsmith_calls_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of calls fail inside the service. Its log has the tracebacks."}
