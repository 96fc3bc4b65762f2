# docker compose up
# QUOTAPOOL_UPSTREAM=http://mock:7414/v1 docker compose --profile demo up
#
# Callers need no token, so ports are published on loopback only.

x-quotapool: &quotapool
  build: .
  restart: unless-stopped
  stop_grace_period: 30s

x-coordinator: &coordinator
  <<: *quotapool
  command: >
    serve --config /etc/quotapool/quotapool.toml --redis redis://redis:6379
    --grpc 0.0.0.0:7411 --http 0.0.0.0:7412 --allow-unauthenticated
  volumes: ["./deploy:/etc/quotapool:ro"]
  depends_on:
    redis: { condition: service_healthy }
  healthcheck:
    test: curl --fail --silent http://127.0.0.1:7412/readyz
    interval: 5s

volumes:
  redis-data:

services:
  redis:
    image: redis:8-alpine
    restart: unless-stopped
    # Persistence keeps the history of usage.
    command: redis-server --port 6379 --appendonly yes --maxmemory 256mb --maxmemory-policy noeviction
    volumes: ["redis-data:/data"]
    healthcheck:
      test: redis-cli -p 6379 ping
      interval: 5s

  coordinator-1:
    <<: *coordinator
    ports: ["127.0.0.1:7411:7411", "127.0.0.1:7412:7412"]

  coordinator-2:
    <<: *coordinator
    ports: ["127.0.0.1:7421:7411", "127.0.0.1:7422:7412"]

  gateway:
    <<: *quotapool
    command: >
      gateway --coordinator http://coordinator-1:7411,http://coordinator-2:7411
      --listen 0.0.0.0:7413 --allow-unauthenticated
    # Longer than --drain, so that running calls can finish.
    stop_grace_period: 11m
    environment:
      QUOTAPOOL_UPSTREAM: ${QUOTAPOOL_UPSTREAM:-https://api.meta.ai/v1}
    ports: ["127.0.0.1:7413:7413"]
    depends_on:
      coordinator-1: { condition: service_healthy }
      coordinator-2: { condition: service_healthy }
    healthcheck:
      test: curl --fail --silent http://127.0.0.1:7413/readyz
      interval: 5s

  mock:
    <<: *quotapool
    profiles: [demo]
    command: mock --listen 0.0.0.0:7414 --allow-unauthenticated
    healthcheck:
      test: curl --fail --silent http://127.0.0.1:7414/v1/models
      interval: 5s

  load:
    <<: *quotapool
    profiles: [demo]
    command: >
      load --coordinator http://coordinator-1:7411,http://coordinator-2:7411
      --mock http://mock:7414
    depends_on:
      coordinator-1: { condition: service_healthy }
      coordinator-2: { condition: service_healthy }
      mock: { condition: service_healthy }
