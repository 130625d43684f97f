# The base, with its workers left to train, and a pool of samplers that grows with the queue.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tinsmith
resources:
  - ../base
  - sampler.yaml
  - autoscaler.yaml
patches:
  - path: worker.yaml

# As in the base, which does not reach sampler.yaml.
images:
  - {name: tinsmith-worker, newName: tinsmith-worker, newTag: 0.1.0}
