# It reads the rule in deploy/prometheus/autoscaling.yaml, through an adapter for external metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tinsmith-sampler
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tinsmith-sampler}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric: {name: "tinsmith:sample_tokens:avg2m"}
        # For each sampler. About its KV cache: with more, requests wait for room.
        target: {type: AverageValue, averageValue: 300k}
  behavior:
    # A new pod needs minutes to load, and an RL loop samples in bursts.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
