"""moto's S3 on loopback, with a record of who asked for what."""

import re
import threading
import urllib.request
import uuid
from typing import NamedTuple

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug import Response
from werkzeug.serving import WSGIRequestHandler, make_server

from workers.storage.bucket import Bucket


class S3Call(NamedTuple):
    access_key: str
    method: str
    key: str
    query: str


def s3_error(status, code, message, more=""):
    """As S3 writes it, with a line break after the declaration."""
    body = f"<Error><Code>{code}</Code><Message>{message}</Message>{more}</Error>"
    return Response(f'<?xml version="1.0" encoding="UTF-8"?>\n{body}', status)


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class LoopbackS3:
    """`options` holds no credentials, so that a guest has to use its machine's identity."""

    def __init__(self, host="127.0.0.1"):
        """`host` may also be an address in a test's own network namespace."""
        self._host = host

    def __enter__(self):
        self.calls = []
        self.intercept = lambda: None  # may give a response, to send in place of moto's
        self.name = f"bucket-{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}"
        self._moto = create_backend_app("s3")
        self._server = make_server(self._host, 0, self._app, True, request_handler=_Quiet)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        endpoint = f"http://{self._host}:{self._server.port}"
        self.options = {"endpoint": endpoint, "region": "us-east-1"}
        self.credentials = {"access_key_id": "CONTROLLERKEY", "secret_access_key": "testing"}
        create = urllib.request.Request(f"{self.options['endpoint']}/{self.name}", method="PUT")
        urllib.request.urlopen(create).close()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def bucket(self):
        return Bucket(self.url, self.options | self.credentials)

    def _app(self, environ, start_response):
        if signed := re.search(r"Credential=(\w+)/", environ.get("HTTP_AUTHORIZATION", "")):
            key = environ["PATH_INFO"].removeprefix(f"/{self.name}").lstrip("/")
            call = S3Call(signed[1], environ["REQUEST_METHOD"], key, environ["QUERY_STRING"])
            self.calls.append(call)
        return (self.intercept() or self._moto)(environ, start_response)
