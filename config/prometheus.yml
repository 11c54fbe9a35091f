# For a server with `http = 7412` on the same host. Make the token with `dunlin token monitor > dunlin.token`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dunlin
    authorization:
      credentials_file: dunlin.token
    static_configs:
      - targets: ["127.0.0.1:7412"]
    # Off loopback, with a copy of http.pem from the cluster's folder:
    # scheme: https
    # tls_config: {ca_file: http.pem}
