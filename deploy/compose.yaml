# The support example, with a container for each actor. See docs/guides/deploy.md.
name: callboard

x-callboard: &callboard
  image: callboard-support
  pull_policy: never  # `keys` builds it
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# These two steps hold every key, and exit.
x-administrator: &administrator
  <<: *callboard
  environment:
    CALLBOARD_HOME: /keys
    CALLBOARD_BUS: nats://nats:4222
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    MODEL: ${MODEL:?copy .env.example to .env and name a model}
    MODEL_API: ${MODEL_API:-chat}
    MAX_OUTPUT_TOKENS: ${MAX_OUTPUT_TOKENS:-16384}
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    OPENAI_BASE_URL: ${OPENAI_BASE_URL:-https://api.openai.com/v1}
    ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
    ANTHROPIC_BASE_URL: ${ANTHROPIC_BASE_URL:-https://api.anthropic.com}

# Every other setting comes from the .env in the folder that the service mounts.
x-service: &service
  <<: *callboard
  environment: {CALLBOARD_HOME: /identity}
  restart: unless-stopped
  stop_grace_period: 35s  # SIGTERM gives the work in hand 25 s
  depends_on:
    provision: {condition: service_completed_successfully}

x-identity: &identity {type: volume, source: secrets, target: /identity, read_only: true}

services:
  keys:
    <<: *administrator
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    network_mode: none
    command:
      - sh
      - -ec
      - |
        callboard keys export /secrets --listen 0.0.0.0:4222 --store /data
        cp /secrets/nats-server.conf /secrets/nats-users.conf /nats-config
    volumes: ["keys:/keys", "secrets:/secrets", "nats-config:/nats-config"]

  # The exported configuration has each identity's permissions, and `sync_interval: always`.
  nats:
    image: nats:2.12-alpine
    command: [nats-server, --config, /nats-config/nats-server.conf, --http_port, "8222"]
    volumes: ["nats-config:/nats-config:ro", "nats-data:/data"]
    restart: unless-stopped
    stop_grace_period: 35s
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s
      start_period: 5m  # a large store takes a while to open
    depends_on:
      keys: {condition: service_completed_successfully}

  provision:
    <<: *administrator
    command: [callboard, keys, provision]
    volumes: ["keys:/keys"]
    depends_on:
      nats: {condition: service_healthy}

  # It keeps traces in memory. `callboard export ID --format otlp` sends one again.
  jaeger:
    image: jaegertracing/jaeger:2.14.0
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

  gateway:
    <<: *service
    command: [callboard, serve, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: [{<<: *identity, volume: {subpath: gateway, nocopy: true}}]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/healthz")
      interval: 10s
      start_period: 30s

  router:
    <<: *service
    command: [callboard, actor, router]
    volumes: [{<<: *identity, volume: {subpath: router, nocopy: true}}]

  synthesizer:
    <<: *service
    command: [callboard, actor, synthesizer]
    volumes: [{<<: *identity, volume: {subpath: synthesizer, nocopy: true}}]

  watchdog:
    <<: *service
    command: [callboard, actor, watchdog]
    volumes: [{<<: *identity, volume: {subpath: watchdog, nocopy: true}}]

  classifier:
    <<: *service
    command: [callboard, actor, classifier]
    volumes: [{<<: *identity, volume: {subpath: classifier, nocopy: true}}]

  understudy:
    <<: *service
    command: [callboard, actor, understudy]
    volumes: [{<<: *identity, volume: {subpath: understudy, nocopy: true}}]

  rules:
    <<: *service
    command: [callboard, actor, rules]
    volumes: [{<<: *identity, volume: {subpath: rules, nocopy: true}}]

  librarian:
    <<: *service
    command: [callboard, actor, librarian]
    volumes: [{<<: *identity, volume: {subpath: librarian, nocopy: true}}]

  writer:
    <<: *service
    command: [callboard, actor, writer]
    volumes: [{<<: *identity, volume: {subpath: writer, nocopy: true}}]

  checker:
    <<: *service
    command: [callboard, actor, checker]
    volumes: [{<<: *identity, volume: {subpath: checker, nocopy: true}}]

  quoter:
    <<: *service
    command: [callboard, actor, quoter]
    volumes: [{<<: *identity, volume: {subpath: quoter, nocopy: true}}]

  cashier:
    <<: *service
    command: [callboard, actor, cashier]
    tmpfs: [/tmp, /team/refunds]  # the example's make-believe ledger, lost on restart
    volumes: [{<<: *identity, volume: {subpath: cashier, nocopy: true}}]

  generalist:
    <<: *service
    command: [callboard, actor, generalist]
    volumes: [{<<: *identity, volume: {subpath: generalist, nocopy: true}}]

volumes:
  keys:         # every private key, and the roster: back it up
  secrets:      # a folder for each identity
  nats-config:
  nats-data:    # every task: back it up
