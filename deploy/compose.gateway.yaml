# Publishes the gateway, for `supervisorctl ssh` and services' endpoints. See docs/shell.md.
#   SPOT_GATEWAY_HOST=spot.example.com docker compose -f compose.yaml -f compose.gateway.yaml up -d

services:
  supervisor:
    environment:
      SPOT_GATEWAY_HOST: ${SPOT_GATEWAY_HOST:?set it to the name by which machines reach this host}
    ports:
      - 8471:8471
