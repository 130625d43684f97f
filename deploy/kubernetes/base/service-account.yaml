# No pod talks to Kubernetes. The account is there to bind a cloud role for S3, or a pull secret, to.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tinsmith
automountServiceAccountToken: false
