# The workers of one base model, each on one GPU. For another model, copy this under another name and label.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tinsmith-worker
spec:
  replicas: 1
  progressDeadlineSeconds: 1800  # A new pod pulls a large image and downloads the model.
  strategy:
    # With no GPU to spare, a new pod could not start before an old one has gone.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: tinsmith-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tinsmith-worker, app.kubernetes.io/part-of: tinsmith}
    spec:
      serviceAccountName: tinsmith
      enableServiceLinks: false  # They would add TINSMITH_* variables, which are settings.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 90  # Longer than --drain-seconds.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # The model and 16 runs of rank 32 need an 80 GB GPU. The label comes from NVIDIA's GPU feature discovery.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: nvidia.com/gpu.memory, operator: Gt, values: ["80000"]}]
      containers:
        - name: worker
          image: tinsmith-worker
          args:
            - worker
            - --model=Qwen/Qwen3-8B
            - --device=cuda
            - --host=0.0.0.0
            - --health-port=8702
          envFrom:
            - configMapRef: {name: tinsmith}
            - secretRef: {name: tinsmith-backends}
            - secretRef: {name: tinsmith-hub, optional: true}  # HF_TOKEN, for a gated model.
          ports:
            - {name: health, containerPort: 8702}
          # /healthz answers while the model loads, so this has to cover only the imports.
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 10
          resources:
            # `tinsmith plan --runs 16` gives the host memory. The disk holds the model, and states on their way to S3.
            requests: {cpu: "4", memory: 52Gi, ephemeral-storage: 60Gi, nvidia.com/gpu: 1}
            # The worker sizes --offload-mib by the memory limit.
            limits: {memory: 52Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: cache, emptyDir: {}}
