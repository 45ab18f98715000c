"""The few calls that we make, as plain JSON through the official client.

The client finds and renews credentials as kubectl does. Its models are not sent: a request is
stored as JSON, and they would drop the fields of a `pod_template` that they do not know.
"""

import json
import os
import threading
from contextlib import suppress
from typing import Any

import urllib3

from providers.base import Misconfigured, OutcomeUnknown
from providers.kubernetes.errors import NotFound, error_for
from providers.kubernetes.settings import Settings

try:
    from kubernetes import client, config
except ImportError as error:
    raise Misconfigured("its client is missing; install spot-supervisor[kubernetes]") from error

Object = dict[str, Any]
_TIMEOUTS_S = (5, 30)  # to connect, and to read
_PAGE_SIZE = 500
_CONNECTIONS = 64


def path_of(namespace: str, kind: str, name: str = "") -> str:
    return f"/api/v1/namespaces/{namespace}/{kind}/{name}".rstrip("/")


class Api:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._client: client.ApiClient | None = None

    def call(self, method: str, path: str, body: Object | None = None, **query: object) -> Object:
        connection = self._connect()
        try:
            with self._lock:  # credentials are renewed here
                request = connection.param_serialize(
                    method,
                    path,
                    query_params=[(name, value) for name, value in query.items() if value],
                    header_params={"Accept": "application/json"},
                    body=body,
                    auth_settings=["BearerToken"],
                )
            reply = connection.call_api(*request, _request_timeout=_TIMEOUTS_S)
            data = reply.response.data
        except (urllib3.exceptions.HTTPError, client.ApiException, OSError) as error:
            raise self._unreachable(connection, error) from error
        except config.ConfigException as error:
            raise Misconfigured(f"cannot renew the cluster's credentials: {error}") from error
        if reply.status in (401, 403):
            self._client = None  # the next call reads the credentials again
        if reply.status >= 300:
            raise error_for(reply.status, data, reply.headers.get("Retry-After"))
        with suppress(ValueError):
            if isinstance(answer := json.loads(data), dict):
                return answer
        raise OutcomeUnknown(f"{connection.configuration.host} does not answer as Kubernetes does")

    def find(self, path: str) -> Object | None:
        with suppress(NotFound):
            return self.call("GET", path)
        return None

    def list(self, path: str, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        items: list[Object] = []
        following = ""
        while True:
            query = {"labelSelector": selector, "limit": _PAGE_SIZE, "continue": following}
            page = self.call("GET", path, None, **query)
            if "items" not in page:
                raise OutcomeUnknown(f"the answer for {path} is not a list")
            items += page["items"] or []
            if not (following := page.get("metadata", {}).get("continue", "")):
                return items

    def _connect(self) -> client.ApiClient:
        with self._lock:
            connection = self._client or client.ApiClient(self._configuration())
            self._client = connection
            return connection

    def _configuration(self) -> client.Configuration:
        file, context = self._settings.kubeconfig, self._settings.context
        found = client.Configuration()
        is_named = file or context or os.environ.get("KUBECONFIG")
        try:
            if not is_named and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(found)
            else:
                name = str(file.expanduser()) if file else None
                config.load_kube_config(name, context, found, persist_config=False)
        except Exception as error:  # the loader lets every kind through from a malformed file
            # YAML's errors quote the file, which holds credentials.
            is_safe = isinstance(error, config.ConfigException | OSError)
            raise Misconfigured(
                f"cannot use {file or 'the default kubeconfig'}: "
                f"{error if is_safe else 'it is malformed'}; "
                "set providers.kubernetes.kubeconfig and context to what kubectl uses"
            ) from None
        found.retries = urllib3.Retry(False)
        found.connection_pool_maxsize = _CONNECTIONS
        return found

    def _unreachable(self, connection: client.ApiClient, error: Exception) -> Exception:
        host = connection.configuration.host
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            self._client = None
            return Misconfigured(f"the kubeconfig's authority did not sign {host}'s certificate")
        return OutcomeUnknown(f"cannot reach {host}: {error}")
