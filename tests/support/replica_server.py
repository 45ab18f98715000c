"""A replica's server that does as each request's path says. It needs only the standard library.

Every reply names the replica in `X-Replica`. Files in its folder steer it, and tell what it saw.
"""

import asyncio
import hashlib
import json
import os
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

NAME = os.environ.get("SPOT_JOB_ID", "")


class Call:
    def __init__(self, head, reader, writer):
        first, *lines = head.decode().split("\r\n")[:-2]
        self.method, self.target, _ = first.split()
        self.headers = [line.split(": ", 1) for line in lines]
        self.query = dict(parse_qsl(urlsplit(self.target).query))
        self.reader, self.writer, self.body = reader, writer, b""

    def begin(self, more="Transfer-Encoding: chunked", status="200 OK"):
        head = f"HTTP/1.1 {status}\r\nX-Replica: {NAME}\r\nConnection: close\r\n{more}\r\n\r\n"
        self.writer.write(head.encode())

    def chunk(self, data):
        self.writer.write(b"%x\r\n%s\r\n" % (len(data), data))

    async def health(self):
        self.begin("Content-Length: 0", "503 No" if Path("unhealthy").exists() else "200 OK")

    async def echo(self):
        seen = {"method": self.method, "target": self.target, "headers": self.headers}
        body = json.dumps(seen | {"sha256": hashlib.sha256(self.body).hexdigest()}).encode()
        self.begin(f"Content-Length: {len(body)}")
        self.writer.write(b"" if self.method == "HEAD" else body)

    async def raw(self):
        """The request's body is the whole reply."""
        self.writer.write(self.body.replace(b"{port}", os.environ["SPOT_PORT"].encode()))

    async def hold(self):
        """Sends the head and `first`, and the rest once the file `until` is there."""
        name, is_framed = self.query["until"], "unframed" not in self.query
        self.begin(*() if is_framed else ["X-Unframed: yes"])
        send = self.chunk if is_framed else self.writer.write
        if first := self.query.get("first"):
            send(first.encode())
        Path(f"{name}.held").touch()
        while not Path(name).exists():
            if self.reader.at_eof():
                return Path(f"{name}.cancelled").touch()
            await asyncio.sleep(0.02)
        send(b"rest")
        return send(b"")

    async def drop(self):
        """Hangs up after the head, as a server does that dies in prefill."""
        with Path(self.query["count"]).open("a") as count:
            count.write("x")
        self.begin()

    async def reset(self):
        """Aborts a reply that has no length, once the file `until` is there."""
        self.begin("X-Unframed: yes")
        self.writer.write(b"half")
        while not Path(self.query["until"]).exists():
            await asyncio.sleep(0.02)
        line = self.writer.get_extra_info("socket")
        line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()

    async def expire(self):
        """Dies in a reply that has no length, and its port outlasts the connection a little."""
        self.begin("X-Unframed: yes")
        self.writer.write(b"half")
        self.writer.write_eof()
        time.sleep(0.3)
        os._exit(1)

    async def flood(self):
        self.begin()
        with Path("flooded").open("wb", buffering=0) as count:
            for _ in range(int(self.query["blocks"])):
                self.chunk(b"x" * 65536)
                await self.writer.drain()
                count.write(b"x")
        self.chunk(b"")

    async def completions(self):
        """Counts on from the prompt's last number, at `rate` a second, or hangs up `after` some."""
        asked = json.loads(self.body)
        words, began = asked["prompt"].split(), time.monotonic()
        self.begin("Transfer-Encoding: chunked\r\nContent-Type: text/event-stream")
        for made in range(1, asked["max_tokens"] + 1):
            if made > asked.get("after", made):
                return
            ending = "length" if made == asked["max_tokens"] else None
            choice = {"index": 0, "text": f" {int(words[-1]) + made}", "finish_reason": ending}
            usage = {"prompt_tokens": len(words), "completion_tokens": made}
            event = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "counter"}
            event |= {"choices": [choice], "usage": usage | {"total_tokens": len(words) + made}}
            self.chunk(f"data: {json.dumps(event)}\n\n".encode())
            await self.writer.drain()
            await asyncio.sleep(began + made / asked.get("rate", 1000) - time.monotonic())
        self.chunk(b"data: [DONE]\n\n")
        self.chunk(b"")


async def answer(reader, writer):
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        call = Call(await reader.readuntil(b"\r\n\r\n"), reader, writer)
        lengths = [value for name, value in call.headers if name.lower() == "content-length"]
        call.body = await reader.readexactly(int(lengths[0]) if lengths else 0)
        await getattr(call, urlsplit(call.target).path.rpartition("/")[2], call.echo)()
    writer.close()


async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", os.environ["SPOT_PORT"], backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
