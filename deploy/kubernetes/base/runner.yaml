# It runs jobs. It listens only on loopback, so it has no probes. Add replicas for more slots.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tinsmith-runner
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tinsmith-runner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tinsmith-runner, app.kubernetes.io/part-of: tinsmith}
    spec:
      serviceAccountName: tinsmith
      enableServiceLinks: false  # They would add TINSMITH_* variables, which are settings.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: runner
          image: tinsmith-api
          args: [runner, --job-slots=4]
          envFrom:
            - configMapRef: {name: tinsmith}
            - secretRef: {name: tinsmith-backends}
          resources:
            requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 10Gi}
            limits: {memory: 18Gi}  # Above --job-slots times --job-mib.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
