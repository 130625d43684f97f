# For `promtool test rules`: a healthy service raises nothing, and a sick one raises each alert once.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tinsmith"}', values: 1x20 0x20}
      - {series: 'tinsmith_model_ready{model="m", instance="a"}', values: 1x20 0x20}
      - {series: 'tinsmith_model_ready{model="m", instance="b"}', values: 1x20 0x20}
      - {series: 'tinsmith_runs{model="m", state="running"}', values: 5x41}
      - {series: 'tinsmith_runs{model="m", state="stuck"}', values: 0x20 2x20}
      - {series: 'tinsmith_queue_wait_seconds{model="m"}', values: 30x20 700x20}
      - {series: 'tinsmith_recent_worker_deaths{model="m"}', values: 1x20 3x20}
      - {series: 'tinsmith_recent_failures{model="m"}', values: 2x20 50x20}
      - {series: 'tinsmith_recent_sample_failures{model="m", state="failed"}', values: 0x20 1x20}
      - {series: 'tinsmith_recent_sample_failures{model="m", state="refused"}', values: 2x20 50x20}
      - {series: 'tinsmith_stuck_samples{model="m"}', values: 0x20 1x20}
      - {series: 'tinsmith_workers{model="m", state="ready"}', values: 1x20 0x20}
      - {series: 'tinsmith_workers{model="m", state="silent"}', values: 0x20 1x20}
      - {series: 'tinsmith_worker_pass_seconds{model="m", slot="0"}', values: 2x20 700x20}
      - {series: 'tinsmith_worker_kv_active_tokens{model="m", slot="0"}', values: 50x20 99x20}
      - {series: 'tinsmith_worker_kv_limit_tokens{model="m", slot="0"}', values: 100x41}
      - {series: tinsmith_disk_full, values: 0x20 1x20}
      - {series: 'tinsmith_calls_total{route="Sample", status="OK"}', values: 0+100x41}
      - {series: 'tinsmith_calls_total{route="Sample", status="INTERNAL"}', values: 0x20 10+10x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 40m, exp_samples: [{labels: "{}", value: 14}]}
  - interval: 1m
    input_series:
      - {series: 'tinsmith_calls_total{route="POST /api/v1/asample", status="424"}', values: 0+10x20}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing", alertname="TinsmithInternalErrors"})
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 1}]
