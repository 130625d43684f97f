apiVersion: apps/v1
kind: Deployment
metadata:
  name: tinsmith-api
spec:
  template:
    spec:
      containers:
        - name: api
          env:
            - {name: TINSMITH_TLS_CERT, value: /tls/tls.crt}
            - {name: TINSMITH_TLS_KEY, value: /tls/tls.key}
          startupProbe:
            httpGet: {scheme: HTTPS}
          livenessProbe:
            httpGet: {scheme: HTTPS}
          readinessProbe:
            httpGet: {scheme: HTTPS}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: tinsmith-tls, defaultMode: 0440}
