# List every replica of the API. Each counts its own calls and samples, and all give the same other figures.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml, autoscaling.yaml]
scrape_configs:
  - job_name: tinsmith
    authorization:
      credentials_file: /etc/prometheus/tinsmith.key # An operator's key.
    static_configs:
      - targets: ["127.0.0.1:8700"]
