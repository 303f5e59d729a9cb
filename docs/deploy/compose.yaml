# The full stack on one machine, with its settings in .env beside this file. See ../deploying.md.
name: fleetcontrol

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-fleetcontrol: &fleetcontrol
  <<: *confined
  image: fleetcontrol
  pull_policy: never
  init: true
  # Everything that lasts is in PostgreSQL.
  tmpfs: ["/tmp:mode=1777", "/data:mode=700,uid=10001,gid=10001"]
  env_file: .env
  environment:
    DATABASE_URL: postgresql://fleetcontrol:${POSTGRES_PASSWORD:?set it in .env}@postgres/fleetcontrol
    REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    FLEETCONTROL_SECRET_KEY: ${FLEETCONTROL_SECRET_KEY:?set it in .env}
    FLEETCONTROL_PUBLIC_URL: ${FLEETCONTROL_PUBLIC_URL:?set it in .env}
    FLEETCONTROL_LOG_FORMAT: ${FLEETCONTROL_LOG_FORMAT:-json}

x-celery: &celery
  <<: *fleetcontrol
  # The image's check is the server's. /healthz says whether Celery is sweeping.
  healthcheck: {disable: true}
  depends_on:
    server: {condition: service_healthy}
    redis: {condition: service_started}

services:
  server:
    <<: *fleetcontrol
    build: {context: ../.., dockerfile: docs/deploy/Dockerfile}
    command: [fleetcontrol, serve, --host, 0.0.0.0, --workers, "2"]
    # Plain HTTP, so for this machine alone. nginx.conf goes in front of it.
    ports: ["127.0.0.1:8000:8000"]
    ulimits:
      nofile: {soft: 65536, hard: 65536}
    # Not on Redis: a stop needs the database and nothing else.
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *celery
    command: [celery, --quiet, -A, fleetcontrol, worker]

  beat:
    <<: *celery
    command: [celery, --quiet, -A, fleetcontrol, beat]

  postgres:
    <<: *confined
    image: postgres:17
    user: postgres
    command: [postgres, -c, max_connections=200]
    environment:
      POSTGRES_USER: fleetcontrol
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    tmpfs: ["/tmp:mode=1777", "/var/run/postgresql:mode=1777"]
    shm_size: 256m
    stop_grace_period: 1m
    healthcheck:
      # By TCP, since the server that the image runs to make the database listens on a socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fleetcontrol]
      interval: 5s
      start_period: 2m

  redis:
    <<: *confined
    image: redis:7
    user: redis
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]

volumes:
  postgres:
