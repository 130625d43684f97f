# A whole cluster on one machine, with a CPU worker. It reads its secrets from .env: see docs/cluster.md.
name: tinsmith

x-backends: &backends
  TINSMITH_DATABASE_URL: postgresql://tinsmith:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres:5432/tinsmith
  TINSMITH_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379/0
  TINSMITH_S3_URL: s3://tinsmith/cluster
  TINSMITH_S3_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: tinsmith
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in deploy/.env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-tinsmith: &tinsmith
  build: {context: .., dockerfile: deploy/api.Dockerfile}
  environment: *backends
  depends_on:
    migrate: {condition: service_completed_successfully}
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 1m

services:
  postgres:
    image: postgres:18.6
    environment:
      POSTGRES_USER: tinsmith
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes: ["postgres:/var/lib/postgresql"]
    shm_size: 256m
    restart: unless-stopped
    healthcheck:
      <<: *health
      # Over TCP: the temporary server that sets up a new database answers on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tinsmith]

  redis:
    image: redis:8.8.0
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in deploy/.env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in deploy/.env}
    restart: unless-stopped
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, ping]

  # It has no network, since its gRPC ports ask for no key. `s3` reaches it through a socket in its volume.
  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.localSocket=/data/s3.sock
      - -s3.iam=false
      - -s3.port.iceberg=0
      - -master.telemetry=false
      # Grow in files of 1 GB for as long as the disk has room.
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -volume.max=100000
    environment:
      AWS_ACCESS_KEY_ID: tinsmith
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in deploy/.env}
    network_mode: none
    volumes: ["s3:/data"]
    restart: unless-stopped
    stop_grace_period: 60s
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  # SeaweedFS does not sync what it acknowledges, so this holds each answer until the volume is on the disk.
  s3:
    <<: *tinsmith
    entrypoint: [python, -m, tinsmith_service.local.relay]
    command: ["0.0.0.0", "8333", /data/s3.sock, /data]
    environment: {}
    # The files and the socket belong to SeaweedFS's user.
    user: "0:0"
    cap_add: [DAC_OVERRIDE]
    volumes: ["s3:/data:ro"]
    depends_on:
      seaweedfs: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8333/healthz')"]

  migrate:
    <<: *tinsmith
    command: [db, upgrade]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      s3: {condition: service_healthy}
    restart: "no"

  api:
    <<: *tinsmith
    command: [api, --host=0.0.0.0]
    environment:
      <<: *backends
      TINSMITH_ADMIN_KEY: ${TINSMITH_ADMIN_KEY:?set it in deploy/.env}
    ports: ["127.0.0.1:8700:8700", "127.0.0.1:8701:8701"]
    stop_grace_period: 30s
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8700/healthz')"]

  beat:
    <<: *tinsmith
    command: [beat]

  runner:
    <<: *tinsmith
    command: [runner]
    # /tmp is a volume here, since it holds the data of the running jobs.
    tmpfs: []
    volumes: [/tmp]

  worker:
    <<: *tinsmith
    build: {context: .., dockerfile: deploy/worker.Dockerfile}
    command: [worker, "--model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --health-port=8702]
    environment:
      <<: *backends
      HF_TOKEN:
    # /tmp is a volume here: compiled kernels are loaded from it, which a tmpfs forbids, and transfers are large.
    tmpfs: []
    volumes: [/tmp, "cache:/cache"]
    stop_grace_period: 90s  # Longer than --drain-seconds.
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8702/readyz')"]
      start_period: 30m  # The first start downloads the model.

volumes:
  cache:
  postgres:
  s3:
