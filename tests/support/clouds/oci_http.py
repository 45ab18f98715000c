"""A loopback server that keeps a request's own bytes, which its signature covers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl

from tests.support.clouds.oci_identity import Refusal


class Call(NamedTuple):
    method: str
    target: str
    headers: object
    data: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))

    @property
    def body(self):
        return json.loads(self.data)


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        try:
            reply = self.server.answer(Call(self.command, self.path, self.headers, data))
        except Refusal as refusal:
            reply = refusal.reply
        if reply:
            status, body, headers = reply
            content = (body if isinstance(body, str) else json.dumps(body, indent=1)).encode()
            self.send_response_only(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_DELETE = serve


class Server(ThreadingHTTPServer):
    """`answer(call)` gives (status, body, headers), or None to drop the connection."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.url = answer, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
