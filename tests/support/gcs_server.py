"""Cloud Storage's XML API on loopback, with one bucket.

It follows https://cloud.google.com/storage/docs/xml-api/reference-methods and `reference-status`
there, for the methods that obstore uses, and keeps the limit of one change a second to an object.
"""

import base64
import hashlib
import re
import threading
import time
import uuid
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from werkzeug import Request, Response
from werkzeug.http import http_date
from werkzeug.serving import WSGIRequestHandler, make_server

TOKEN = "a-test-token"
PAGE_OBJECTS = 3  # Google's is 1,000, and it may return fewer
SMALLEST_PART_BYTES = 5 << 20
_DECLARATION = "<?xml version='1.0' encoding='UTF-8'?>"


class Stored(NamedTuple):
    data: bytes
    at: float

    @property
    def headers(self):
        return {
            "ETag": f'"{hashlib.md5(self.data).hexdigest()}"',
            "x-goog-generation": str(int(self.at * 1e6)),
            "x-goog-metageneration": "1",
        }


class Refusal(Exception):
    def __init__(self, status, code, message, details=""):
        self.status = status
        self.fields = {"Code": code, "Message": message} | ({"Details": details} if details else {})


def slow_down():
    message = (
        "The object exceeded the rate limit for object mutation operations (create, update, and "
        "delete). Please reduce your request rate."
    )
    return Refusal(HTTPStatus.TOO_MANY_REQUESTS, "SlowDown", message)


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class LoopbackGcs:
    """`intercept(request, key)` sees each call first, and may wait or raise a Refusal."""

    name = "training"
    url = f"gs://{name}"

    def __enter__(self):
        self.objects = {}
        self.changes = []  # the keys, in the order in which they were written or deleted
        self.slowed = []  # the keys of the changes that came too soon
        self.intercept = lambda request, key: None
        self._changed_at = {}
        self._uploads = {}
        self._lock = threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._app, True, request_handler=_Quiet)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.options = {"base_url": f"http://127.0.0.1:{self._server.port}", "bearer_token": TOKEN}
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _app(self, environ, start_response):
        request = Request(environ)
        request.get_data()
        bucket, _, key = unquote(urlsplit(environ["RAW_URI"]).path)[1:].partition("/")
        try:
            self.intercept(request, key)
            with self._lock:
                response = self._answer(request, bucket, key)
        except Refusal as refusal:
            response = _xml("Error", _elements(refusal.fields), refusal.status)
        return response(environ, start_response)

    def _answer(self, request, bucket, key):
        if bucket != self.name:
            raise Refusal(404, "NoSuchBucket", "The specified bucket does not exist.")
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise Refusal(401, "AuthenticationRequired", "Authentication required.")
        if request.method in ("PUT", "POST") and request.content_length is None:
            raise Refusal(411, "MissingContentLength", "You must provide the Content-Length.")
        if "uploads" in request.args or "uploadId" in request.args:
            return self._multipart(request, key)
        match request.method, bool(key):
            case "GET", False:
                return self._list(request.args)
            case "GET" | "HEAD", True:
                return self._read(request, key)
            case "PUT", True:
                return self._write(request, key)
            case "DELETE", True:
                self._existing(key)
                self._take_turn(key)
                del self.objects[key]
                return Response(status=204)
        raise Refusal(405, "MethodNotAllowed", "The method is not allowed against this resource.")

    def _existing(self, key):
        if key not in self.objects:
            details = f"No such object: {self.name}/{key}"
            raise Refusal(404, "NoSuchKey", "The specified key does not exist.", details)
        return self.objects[key]

    def _take_turn(self, key):
        if time.monotonic() - self._changed_at.get(key, -1) < 1:
            self.slowed.append(key)
            raise slow_down()
        self._changed_at[key] = time.monotonic()
        self.changes.append(key)

    def _store(self, key, data):
        self._take_turn(key)
        self.objects[key] = Stored(data, time.time())
        return self.objects[key].headers

    def _write(self, request, key):
        generation = self.objects[key].headers["x-goog-generation"] if key in self.objects else "0"
        if request.headers.get("x-goog-if-generation-match", generation) != generation:
            message = "At least one of the pre-conditions you specified did not hold."
            raise Refusal(412, "PreconditionFailed", message)
        if source := request.headers.get("x-goog-copy-source"):
            copied = self._existing(unquote(source).lstrip("/").partition("/")[2])
            return _xml("CopyObjectResult", "", headers=self._store(key, copied.data))
        return Response(headers=self._store(key, request.data))

    def _read(self, request, key):
        stored = self._existing(key)
        headers = stored.headers | {"Last-Modified": http_date(stored.at)}
        if not request.range:
            return Response(stored.data, headers=headers)
        size = len(stored.data)
        if not (span := request.range.range_for_length(size)):
            raise Refusal(416, "InvalidRange", "The requested range cannot be satisfied.")
        headers["Content-Range"] = request.range.to_content_range_header(size)
        return Response(stored.data[slice(*span)], 206, headers)

    def _list(self, query):
        if query.get("list-type") != "2" or "delimiter" in query:
            raise Refusal(501, "NotImplemented", "This stand-in lists only flat, by token.")
        prefix = query.get("prefix", "")
        after = base64.urlsafe_b64decode(query.get("continuation-token", "")).decode()
        keys = sorted(key for key in self.objects if key.startswith(prefix) and key > after)
        page, more = keys[:PAGE_OBJECTS], len(keys) > PAGE_OBJECTS
        head = {"Name": self.name, "Prefix": prefix, "KeyCount": len(page)}
        if more:
            head["NextContinuationToken"] = base64.urlsafe_b64encode(page[-1].encode()).decode()
        head["IsTruncated"] = str(more).lower()
        return _xml("ListBucketResult", _elements(head) + "".join(map(self._contents, page)))

    def _contents(self, key):
        stored = self.objects[key]
        moment = datetime.fromtimestamp(stored.at, UTC).isoformat(timespec="milliseconds")
        fields = {
            "Key": key,
            "Generation": stored.headers["x-goog-generation"],
            "MetaGeneration": 1,
            "LastModified": re.sub(r"\+00:00$", "Z", moment),
            "ETag": stored.headers["ETag"],
            "Size": len(stored.data),
        }
        return f"<Contents>{_elements(fields)}</Contents>"

    def _multipart(self, request, key):
        names = {"Bucket": self.name, "Key": key}
        if "uploads" in request.args:
            upload = uuid.uuid4().hex
            self._uploads[upload] = {}
            return _xml("InitiateMultipartUploadResult", _elements(names | {"UploadId": upload}))
        upload = request.args["uploadId"]
        if upload not in self._uploads:
            raise Refusal(404, "NoSuchUpload", "The requested upload was not found.")
        if request.method == "PUT":
            part = self._uploads[upload][request.args["partNumber"]] = Stored(request.data, 0)
            return Response(headers={"ETag": part.headers["ETag"]})
        if request.method == "DELETE":
            del self._uploads[upload]
            return Response(status=204)
        headers = self._store(key, _assembled(self._uploads[upload], request.data))
        del self._uploads[upload]
        fields = names | {"ETag": headers["ETag"]}
        return _xml("CompleteMultipartUploadResult", _elements(fields), headers=headers)


def _assembled(uploaded, request_body):
    parts = []
    for named in ElementTree.fromstring(request_body):
        part = uploaded.get(named.findtext("PartNumber"))
        if part is None or part.headers["ETag"] != named.findtext("ETag"):
            raise Refusal(400, "InvalidPart", "One or more of the parts could not be found.")
        parts.append(part.data)
    if any(len(part) < SMALLEST_PART_BYTES for part in parts[:-1]):
        raise Refusal(400, "EntityTooSmall", "A part is smaller than the minimum size.")
    return b"".join(parts)


def _elements(fields):
    return "".join(f"<{name}>{escape(str(text))}</{name}>" for name, text in fields.items())


def _xml(root, content, status=200, headers=None):
    body = f"{_DECLARATION}<{root}>{content}</{root}>"
    return Response(body, status, headers, content_type="application/xml; charset=UTF-8")
