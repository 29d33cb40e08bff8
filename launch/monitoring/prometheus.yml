# Scrapes a job that was started with --metrics 127.0.0.1:9400. List one target for each node.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: ddpwatch
    static_configs:
      - targets: ["127.0.0.1:9400"]
