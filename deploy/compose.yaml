# One daemon and a persistent Redis. See docs/deployment.md. Needs Compose 2.24 or later.
name: spot-supervisor

services:
  supervisor:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --config, /etc/spot-supervisor/config.yaml]
    configs:
      - source: supervisor
        target: /etc/spot-supervisor/config.yaml
    environment:
      SPOT_TOKEN: ${SPOT_TOKEN:?set it to the output of openssl rand -hex 32}
      SPOT_SECRETS_KEY: ${SPOT_SECRETS_KEY:?set it to the output of openssl rand -hex 32}
    env_file:
      - path: .env # cloud credentials and alert secrets
        required: false
    ports:
      - 127.0.0.1:8470:8470
    networks: [default, state]
    volumes:
      - home:/var/lib/spot-supervisor
    depends_on:
      redis:
        condition: service_healthy
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8470/readyz", timeout=5)
      interval: 30s
      start_period: 2m
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  redis:
    image: redis:7.4-alpine
    user: redis
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    # It has no password, so only the daemon can reach it.
    networks: [state]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 1m
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

configs:
  supervisor:
    # Add your bucket, providers and alerts. $${NAME} is left for the daemon to fill in.
    content: |
      redis: redis://redis:6379/0
      listen: 0.0.0.0:8470
      token: $${SPOT_TOKEN}
      secrets_key: $${SPOT_SECRETS_KEY}
      gateway: {address: [${SPOT_GATEWAY_HOST:+"${SPOT_GATEWAY_HOST}:8471"}]} # see compose.gateway.yaml

networks:
  state:
    internal: true

volumes:
  home:
  redis:
