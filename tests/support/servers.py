"""Collectors and webhooks on loopback, which keep what they are sent."""

import contextlib
import http.server
import json
import socket
import threading
from dataclasses import dataclass


class Lines:
    """A TCP server. Its port is taken at once, and refuses connections until `start`."""

    def __init__(self):
        self.lines, self._connections = [], []
        self._bind(0)
        self.port = self._listener.getsockname()[1]

    def _bind(self, port):
        self._listener = socket.socket()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._listener.bind(("127.0.0.1", port))

    def start(self, *, reading=True):
        if not reading:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        self._listener.listen()
        if reading:
            threading.Thread(target=self._accept, args=[self._listener], daemon=True).start()
        return self

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                self._connections.append(connection := listener.accept()[0])
                threading.Thread(target=self._read, args=[connection], daemon=True).start()

    def _read(self, connection):
        with contextlib.suppress(OSError), connection.makefile() as file:
            for line in file:
                self.lines.append(line)

    def stop(self):
        self.close()
        self._bind(self.port)

    def close(self):
        for each in (self._listener, *self._connections):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    @property
    def events(self):
        return [json.loads(line) for line in self.lines]


@dataclass
class Post:
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Http(http.server.ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, then with 200. A status of None never answers."""

    def __init__(self, *statuses, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.posts, self.statuses, self.closed = [], list(statuses), threading.Event()
        self.address = f"127.0.0.1:{self.server_port}"
        self.retry_after = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.server.posts.append(Post(self.path, self.headers, body))
        if status is None:
            self.server.closed.wait()
            return
        self.send_response(status)
        if self.server.retry_after:
            self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def otlp_records(server):
    """(resource attributes, record) pairs, decoded by OpenTelemetry's own protobuf classes."""
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

    return [
        (attributes(logs.resource), record)
        for post in server.posts
        for logs in ExportLogsServiceRequest.FromString(post.body).resource_logs
        for scope in logs.scope_logs
        for record in scope.log_records
    ]


def attributes(message):
    return {pair.key: _value(pair.value) for pair in message.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return {pair.key: _value(pair.value) for pair in value.kvlist_value.values}
    return kind and getattr(value, kind)
