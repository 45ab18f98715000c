# From the repository's root: docker build -f deploy/Dockerfile -t spot-supervisor .

FROM python:3.12-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY providers providers
COPY supervisor supervisor
COPY workers workers
RUN python -m venv /opt/spot-supervisor \
    && /opt/spot-supervisor/bin/pip install --no-cache-dir ".[apprise,kubernetes]"

FROM python:3.12-slim-bookworm
# Redis serves a daemon that is given no `redis` URL. tini reaps the local provider's instances.
# `supervisorctl ssh` runs OpenSSH's client.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client redis-server tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /var/lib/spot-supervisor spot-supervisor \
    && install -d -m 0700 -o spot-supervisor -g spot-supervisor /var/lib/spot-supervisor
COPY --from=build /opt/spot-supervisor /opt/spot-supervisor
ENV PATH=/opt/spot-supervisor/bin:$PATH \
    SPOT_HOME=/var/lib/spot-supervisor
# By number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /var/lib/spot-supervisor
VOLUME /var/lib/spot-supervisor
EXPOSE 8470 8471
ENTRYPOINT ["tini", "--", "supervisorctl"]
CMD ["serve"]
