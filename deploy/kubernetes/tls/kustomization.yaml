# The base, with TLS on both ports of the API from the secret tinsmith-tls.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: api.yaml
