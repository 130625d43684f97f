# The pool, with vLLM drawing its samples: see docs/vllm.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tinsmith
resources:
  - ../pool
patches:
  - path: sampler.yaml
