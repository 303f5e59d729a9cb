# A gateway, with its settings in gateway.env beside this file. See ../gateway.md.
name: fleetcontrol-gateway

services:
  gateway:
    image: fleetcontrol
    pull_policy: never
    build: {context: ../.., dockerfile: docs/deploy/Dockerfile}
    command: [fleetcontrol, gateway, --host, 0.0.0.0]
    init: true
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: {driver: local}
    env_file: gateway.env
    environment:
      FLEETCONTROL_STATE_DIR: /data
      # The container's own name changes whenever it is made anew.
      FLEETCONTROL_WORKER_ID: gateway
    volumes: ["state:/data"]
    # Plain HTTP, so for this machine alone, and for containers on this network.
    ports: ["127.0.0.1:8100:8100"]
    ulimits:
      nofile: {soft: 65536, hard: 65536}
    # The drain, and then the last calls to providers and the server.
    stop_grace_period: 40s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8100); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)
      start_period: 10s

volumes:
  state:
