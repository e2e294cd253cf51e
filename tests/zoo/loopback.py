"""A server on loopback. It serves plain files, and answers for paths with /resolve/ as the Hugging Face hub does."""

import hashlib
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

COMMIT = "0123456789" * 4
CUT_BYTES = 2**17


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        server, path = self.server, self.path.replace("/resolve/main/", f"/resolve/{COMMIT}/")
        server.requests.append(Request(self.command, path, {k.lower(): v for k, v in self.headers.items()}))
        faults = (server.faults if self.command == "GET" else server.head_faults)[path]
        fault = faults.pop(0) if faults else None
        content = server.files.get(path)
        if fault == "silent":
            return server.release.wait(60)
        if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.start(401)
        if content is None or isinstance(fault, int):
            return self.start(fault or 404, {"Retry-After": server.retry_after} if fault == 429 else {})
        # The hub identifies a weights file by its SHA-256, and a small file by its git id.
        blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content))
        etag = (blob if path.endswith(".json") else hashlib.sha256(content)).hexdigest()
        about = {"X-Repo-Commit": COMMIT, "X-Linked-ETag": etag, "X-Linked-Size": len(content)}
        if path in server.redirects:
            return self.start(302, about | {"Location": server.redirects[path]})
        first = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.resumes else 0
        if first:
            about["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        content = (content[::-1] if fault == "corrupt" else content)[first:]
        self.start(206 if first else 200, about | {"Content-Length": len(content)})
        return self.command == "GET" and self.send(content, fault)

    do_GET = do_HEAD = answer

    def start(self, status, headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()

    def send(self, content, fault):
        part = CUT_BYTES if len(content) > CUT_BYTES else 100
        self.wfile.write(content[:part])
        if fault == "stall":
            self.server.release.wait(60)
        if fault != "cut":
            self.wfile.write(content[part:])

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`faults` and `head_faults` list, for a path, what goes wrong in its next GET and HEAD requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.files, self.redirects, self.requests = {}, {}, []
        self.faults, self.head_faults = defaultdict(list), defaultdict(list)
        self.token, self.resumes, self.retry_after = None, True, "7"
        self.release = threading.Event()

    @property
    def downloads(self):
        return [request.path for request in self.requests if request.method == "GET"]

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()
