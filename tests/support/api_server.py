"""A loopback stand-in for the API server, for the faults that a real one cannot be made to show on demand."""

import json
import queue
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

END = object()


class Request(NamedTuple):
    verb: str
    query: dict
    body: dict | None
    time: float


class StandInApiServer(ThreadingHTTPServer):
    """Serves one object as every Node and ConfigMap, for the length of a `with` block.

    `faults[verb]` holds handlers that answer the next requests in its place. What is put on `stream` goes to
    the open watch, which otherwise stays silent for ever.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = "first"
        self.object = {
            "metadata": {"name": "gpu-1", "uid": "1", "resourceVersion": "1", "labels": {"a": "1"}}
        }
        self.faults = defaultdict(deque)
        self.requests = []
        self.stream = queue.Queue()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        for _ in self.seen("watch"):
            self.stream.put(END)
        self.shutdown()
        self.server_close()

    def seen(self, verb):
        return [request for request in self.requests if request.verb == verb]


def refuse(code, reason="", **headers):
    body = (
        json.dumps({"kind": "Status", "code": code, "reason": reason, "message": reason}) if reason else "no"
    )
    return lambda handler: handler.reply(code, body, {key.replace("_", "-"): headers[key] for key in headers})


def hang(handler):
    handler.server.closing.wait()


def drip(handler):
    handler.send_response(200)
    handler.send_header("Content-Length", "100000")
    handler.end_headers()
    while not handler.server.closing.wait(0.05):
        handler.wfile.write(b" ")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        server, query = self.server, dict(parse_qsl(urlsplit(self.path).query))
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        read = "watch" if "watch" in query else "list" if query else "get"
        verb = {"POST": "create", "PATCH": "patch"}.get(self.command, read)
        server.requests.append(Request(verb, query, body, time.monotonic()))
        with suppress(ConnectionError):
            if self.headers["Authorization"] != f"Bearer {server.token}":
                refuse(401, "Unauthorized")(self)
            elif server.faults[verb]:
                server.faults[verb].popleft()(self)
            elif verb == "watch":
                self.watch()
            else:
                if verb == "patch":
                    server.object["metadata"].update(body["metadata"])
                page = {"metadata": {"resourceVersion": "1"}, "items": [server.object]}
                self.reply(200, json.dumps(page if verb == "list" else server.object))

    do_GET = do_POST = do_PATCH = answer  # noqa: N815

    def reply(self, code, body, headers=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def watch(self):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while (change := self.server.stream.get()) is not END:
            line = json.dumps(change).encode() + b"\n"
            for part in (line[:10], line[10:]):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
