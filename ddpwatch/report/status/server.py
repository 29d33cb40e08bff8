"""--metrics: serves /metrics, /healthz and /status, on threads of its own."""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ddpwatch.model import UsageError
from ddpwatch.report.status import metrics
from ddpwatch.report.status.liveness import LoopLiveness
from ddpwatch.report.status.schema import RunStatus, as_json
from ddpwatch.settings import Address

MAX_CLIENTS = 32
LIVENESS_POLL_S = 1.0
MAX_FAILED_TICKS = 8  # two seconds' worth
_TEXT = "text/plain; charset=utf-8"
_FIXES = {
    errno.EADDRINUSE: "choose a free port; two jobs on one machine need one each",
    errno.EACCES: "choose a port above 1023",
}


def _listen(address: Address) -> socket.socket:
    host, port = address
    shown = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        why = getattr(error, "strerror", "not a host name")
        fix = _FIXES.get(number or 0, "name an address of this machine, or 0.0.0.0 for all of them")
        why = why.partition(" (while attempting")[0]
        raise UsageError(f"--metrics: can't listen on {shown} ({why}); {fix}") from None


class _Handler(BaseHTTPRequestHandler):
    server: "MetricsServer"
    server_version = "ddpwatch"
    sys_version = ""
    timeout = 10

    def do_GET(self) -> None:
        code, kind, body = self.server.answer(self.path.partition("?")[0].rstrip("/"))
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Stderr is for events."""


class MetricsServer(ThreadingHTTPServer):
    """Create it on the loop's thread, whose CPU clock it reads. Raises UsageError if bind fails."""

    timeout = LIVENESS_POLL_S

    def __init__(
        self,
        address: Address,
        status: Callable[[], RunStatus],
        tick: Callable[[], object],
        failed_ticks: Callable[[], int] = int,
    ) -> None:
        listener = _listen(address)
        super().__init__(address, _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._status = status
        self._tick = tick
        self._failed_ticks = failed_ticks
        self._loop_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._liveness = LoopLiveness(time.monotonic(), time.clock_gettime(self._loop_clock))
        self._clients: list[socket.socket] = []  # oldest first
        self._closed = threading.Event()
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def _problem(self) -> str | None:
        if (failed := self._failed_ticks()) >= MAX_FAILED_TICKS:
            return f"the watchdog's last {failed} ticks met an error; see its watchdog_error events"
        return self._liveness.problem

    def answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/healthz":
            problem = self._problem
            code = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
            return code, _TEXT, f"{problem or 'ok'}\n".encode()
        if path == "/metrics":
            page = metrics.page(self._status(), healthy=not self._problem)
            return HTTPStatus.OK, metrics.CONTENT_TYPE, page
        if path == "/status":
            return HTTPStatus.OK, "application/json", as_json(self._status()).encode()
        return HTTPStatus.NOT_FOUND, _TEXT, b"ddpwatch serves /metrics, /healthz and /status\n"

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # frees the port, even if a fork holds a copy

    def _serve(self) -> None:
        sampled_at = 0.0
        while not self._closed.is_set():
            with contextlib.suppress(OSError):
                self.handle_request()
                if (now := time.monotonic()) - sampled_at >= LIVENESS_POLL_S / 2:
                    sampled_at = now
                    self._liveness.sample(now, time.clock_gettime(self._loop_clock), self._tick())
        self.server_close()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            client, address = self.socket.accept()
        except OSError:
            self._closed.wait(0.1)  # with no descriptor left, it would spin
            raise
        # Drop the oldest, so that idle connections neither pile up nor block a health check.
        self._clients = [*(old for old in self._clients if old.fileno() >= 0), client]
        if len(self._clients) > MAX_CLIENTS:
            with contextlib.suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        return client, address

    def handle_error(self, request: object, client_address: object) -> None:
        """Silent: clients often hang up, and a traceback would break up the JSON on stderr."""
