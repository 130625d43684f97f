apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tinsmith

resources:
  - namespace.yaml
  - service-account.yaml
  - network-policy.yaml
  - api.yaml
  - beat.yaml
  - runner.yaml
  - worker.yaml

# Set newName and newTag to the images that you pushed.
images:
  - {name: tinsmith-api, newName: tinsmith-api, newTag: 0.1.0}
  - {name: tinsmith-worker, newName: tinsmith-worker, newTag: 0.1.0}

# The generated name ends in a hash, so a change here restarts the pods.
configMapGenerator:
  - name: tinsmith
    literals:
      - TINSMITH_S3_URL=s3://BUCKET/tinsmith
      # - TINSMITH_S3_ENDPOINT_URL=https://HOST  # For a store other than AWS.
      - AWS_DEFAULT_REGION=us-east-1
