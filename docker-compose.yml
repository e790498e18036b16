# Three controllers and two workers:
#   docker compose up -d
#   docker compose exec c1 hasched run -- hostname

x-node: &node
  build:
    context: .
    args:
      BASE_IMAGE: ${HASCHED_BASE_IMAGE:-python:3.12-slim}
  restart: unless-stopped
  depends_on:
    setup:
      condition: service_completed_successfully
  logging:
    options: {max-size: 10m, max-file: "3"}

x-controller: &controller
  <<: *node
  environment:
    HASCHED_CONTROLLER_BIND: 0.0.0.0
    HASCHED_CONFIG: /admin/client.toml
  healthcheck:
    test: [CMD, python3, /opt/compose/health.py, "https://localhost:7700"]
    interval: 10s
    timeout: 8s
    start_period: 30s

x-worker: &worker
  <<: *node
  # Root, so that each job runs as its submitter and cannot read the worker's key.
  user: root
  init: true
  command: [hasched, worker, --dir, /data]
  healthcheck:
    test: [CMD, python3, /opt/compose/health.py, "unix:/run/hasched/socket"]
    interval: 10s
    timeout: 8s
    start_period: 30s

services:
  setup:
    <<: *node
    depends_on: {}
    restart: "no"
    user: root
    network_mode: none
    command: [python3, /opt/compose/prepare.py, /cluster]
    environment:
      HOST_PORTS: ${HASCHED_PORT_1:-7701} ${HASCHED_PORT_2:-7702} ${HASCHED_PORT_3:-7703}
    volumes:
      - admin:/cluster/admin
      - c1:/cluster/c1
      - c2:/cluster/c2
      - c3:/cluster/c3
      - w1:/cluster/w1
      - w2:/cluster/w2

  c1:
    <<: *controller
    hostname: c1
    volumes: ["c1:/data", "admin:/admin:ro"]
    ports: ["127.0.0.1:${HASCHED_PORT_1:-7701}:7700"]
  c2:
    <<: *controller
    hostname: c2
    volumes: ["c2:/data", "admin:/admin:ro"]
    ports: ["127.0.0.1:${HASCHED_PORT_2:-7702}:7700"]
  c3:
    <<: *controller
    hostname: c3
    volumes: ["c3:/data", "admin:/admin:ro"]
    ports: ["127.0.0.1:${HASCHED_PORT_3:-7703}:7700"]

  w1:
    <<: *worker
    hostname: w1
    volumes: ["w1:/data"]
  w2:
    <<: *worker
    hostname: w2
    volumes: ["w2:/data"]

volumes:
  admin:
  c1:
  c2:
  c3:
  w1:
  w2:
