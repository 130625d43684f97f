# The base's worker in the other role. It names no number of replicas, which is the autoscaler's to set.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tinsmith-sampler
spec:
  progressDeadlineSeconds: 1800
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: tinsmith-sampler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tinsmith-sampler, app.kubernetes.io/part-of: tinsmith}
    spec:
      serviceAccountName: tinsmith
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 90
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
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
          env:
            - {name: TINSMITH_ROLE, value: sample}
          envFrom:
            - configMapRef: {name: tinsmith}
            - secretRef: {name: tinsmith-backends}
            - secretRef: {name: tinsmith-hub, optional: true}
          ports:
            - {name: health, containerPort: 8702}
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
            requests: {cpu: "4", memory: 52Gi, ephemeral-storage: 60Gi, nvidia.com/gpu: 1}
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
