# List every daemon by its own address, not a load balancer's: only the leader reports the fleet.
global:
  scrape_interval: 30s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: spot-supervisor  # SpotDaemonDown and SpotNoDaemonReady look for this name
    authorization:
      credentials_file: spot-supervisor.token  # holds the daemon's `token`
    static_configs:
      - targets: ["127.0.0.1:8470"]

  # With services, add each gateway. See docs/endpoint.md.
  # - job_name: spot-supervisor-gateway
  #   authorization:
  #     credentials_file: spot-supervisor.token
  #   static_configs:
  #     - targets: ["127.0.0.1:8471"]
