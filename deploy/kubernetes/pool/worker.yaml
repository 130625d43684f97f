apiVersion: apps/v1
kind: Deployment
metadata:
  name: tinsmith-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: TINSMITH_ROLE, value: train}
