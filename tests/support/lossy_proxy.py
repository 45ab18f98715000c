"""A loopback proxy before a daemon's socket. It delivers every request, and can lose replies."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from supervisor.home import API_SOCKET, socket_path


class LossyProxy:
    def __init__(self, home):
        self.lost = []  # the status of each reply that was dropped
        self._to_lose = {}
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def relay(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
                head = f"{self.requestline}\r\n{headers}Connection: close\r\n\r\n"
                with socket.socket(socket.AF_UNIX) as daemon:
                    daemon.connect(str(socket_path(home, API_SOCKET)))
                    daemon.sendall(head.encode() + body)
                    with daemon.makefile("rb") as stream:
                        reply = stream.read()
                if proxy._to_lose.get((self.command, self.path)):
                    proxy._to_lose[self.command, self.path] -= 1
                    proxy.lost.append(int(reply.split()[1]))
                else:
                    self.wfile.write(reply)

            do_GET = do_POST = do_PUT = do_DELETE = relay

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def lose(self, method, path, replies=1):
        self._to_lose[method, path] = replies

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
