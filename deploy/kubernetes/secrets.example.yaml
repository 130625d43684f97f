# Copy this to secrets.yaml, which git ignores, and fill it in.
apiVersion: v1
kind: Secret
metadata:
  name: tinsmith-backends
  namespace: tinsmith
stringData:
  TINSMITH_DATABASE_URL: postgresql://USER:PASSWORD@HOST:5432/tinsmith?sslmode=require
  TINSMITH_REDIS_URL: rediss://:PASSWORD@HOST:6379/0
  # Leave these two out where the service account gets credentials from the cloud.
  AWS_ACCESS_KEY_ID: ""
  AWS_SECRET_ACCESS_KEY: ""
---
# Only the API reads this one, and it can be deleted once the database has an admin key.
apiVersion: v1
kind: Secret
metadata:
  name: tinsmith-admin
  namespace: tinsmith
stringData:
  TINSMITH_ADMIN_KEY: ""  # echo "tml-$(openssl rand -hex 24)"
---
# Only for kubernetes/vllm.
apiVersion: v1
kind: Secret
metadata:
  name: tinsmith-vllm
  namespace: tinsmith
stringData:
  VLLM_API_KEY: ""  # openssl rand -hex 24
