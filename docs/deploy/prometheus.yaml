# Scrapes one installation. Give each installation a job of its own, whose name starts with "fleetcontrol".
rule_files: [alerts.yaml]

global:
  evaluation_interval: 15s

scrape_configs:
  - job_name: fleetcontrol
    scrape_interval: 15s
    scheme: https
    metrics_path: /metrics # Under a sub-path, put that first.
    authorization:
      credentials_file: fleetcontrol-token # An auditor's.
    static_configs:
      # Every process gives the same answer, so scrape the address that workers use.
      - targets: [control.example.com]
