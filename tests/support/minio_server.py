"""MinIO on loopback: a third party's S3 and AssumeRole, which enforces a session's policy.

Its sessions last 15 minutes at least. So a relay stands in front, to let a test end them early.
"""

import http.client
import os
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3

from tests.support.waiting import free_port, wait_for
from workers.storage.bucket import Bucket

USER, PASSWORD = "the-daemon", "the-daemons-own-password"
ROLE = "arn:aws:iam::123456789012:role/hosts"  # which MinIO ignores
_EXPIRED = b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"


class Minio:
    def __init__(self, folder):
        self._folder = folder
        self._port = free_port()
        self.writers = []  # the sessions' tokens that have written, in order of first use
        self.expired = set()
        self.refused = []  # what MinIO itself forbade a session

    def __enter__(self):
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self._port}"]
        command += ["--certs-dir", self._folder / "certs", self._folder / "data"]
        env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_CI_CD": "on"}
        env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "PATH": os.environ["PATH"]}
        with (self._folder / "minio.log").open("w") as log:
            self._process = subprocess.Popen(
                command, env=env | {"HOME": str(self._folder)}, stdout=log, stderr=log
            )
        self._relay = ThreadingHTTPServer(("127.0.0.1", 0), _Relay)
        self._relay.minio = self
        threading.Thread(target=self._relay.serve_forever, args=[0.02], daemon=True).start()
        endpoint = f"http://127.0.0.1:{self._relay.server_port}"
        self.public = {"endpoint": endpoint, "region": "us-east-1"}
        self.options = self.public | {"access_key_id": USER, "secret_access_key": PASSWORD}
        try:
            wait_for(self._is_ready, "MinIO to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._relay.shutdown()
        self._relay.server_close()
        self._process.kill()
        self._process.wait()

    def new_bucket(self, name, prefix=""):
        boto3.client(
            "s3",
            endpoint_url=self.public["endpoint"],
            region_name="us-east-1",
            aws_access_key_id=USER,
            aws_secret_access_key=PASSWORD,
        ).create_bucket(Bucket=name)
        return Bucket(f"s3://{name}/{prefix}".rstrip("/"), self.options)

    def send(self, method, path, body=None, headers=None):
        line = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            line.request(method, path, body, headers or {})
            reply = line.getresponse()
            return reply.status, reply.getheaders(), reply.read()
        finally:
            line.close()

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "minio.log").read_text()
        with suppress(OSError):
            return self.send("GET", "/minio/health/cluster")[0] == 200
        return False


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        minio, token = self.server.minio, self.headers["X-Amz-Security-Token"]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if token in minio.expired:
            status, headers, data = 400, [("Content-Length", len(_EXPIRED))], _EXPIRED
        else:
            status, headers, data = minio.send(self.command, self.path, body, dict(self.headers))
        if token and status == 403:
            minio.refused.append(f"{self.command} {self.path}")
        if token and (self.command, status) == ("PUT", 200) and token not in minio.writers:
            minio.writers.append(token)
        headers = {name.lower(): value for name, value in headers}
        if headers.pop("transfer-encoding", None):
            headers["content-length"] = len(data)
        with suppress(OSError):  # a machine was killed
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass
