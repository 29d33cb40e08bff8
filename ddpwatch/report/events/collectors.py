"""--log-to: JSON lines and syslog, over TCP and UDP."""

import contextlib
import errno
import fcntl
import functools
import json
import os
import re
import socket
import termios
import time
from collections.abc import Callable, Sequence

from ddpwatch.model import UsageError
from ddpwatch.report.events.sink import SEND_TIMEOUT_S
from ddpwatch.urls import Url

_FACILITY_USER = 1
_SEVERITIES = {"error": 3, "warning": 4, "info": 6}


def sender(url: Url) -> Callable[[Sequence[bytes]], None]:
    """Returns a function that sends a batch of lines, or raises OSError.

    It connects on first use.
    """
    if url.scheme.startswith("otlp"):
        try:
            from ddpwatch.report.events.otlp import OtlpSender

            return OtlpSender(url).send
        except Exception as error:  # a protobuf of the wrong version raises errors of its own
            lack = "missing" if isinstance(error, ImportError) else "broken"
            raise UsageError(
                f"--log-to: {url.scheme}:// needs OpenTelemetry, which is {lack}"
                f" ({type(error).__name__}); run: pip install 'ddpwatch[otlp]'"
            ) from None
    send = functools.partial(_send_udp, url) if url.scheme == "syslog+udp" else _TcpSender(url).send
    return send if url.scheme == "tcp" else lambda lines: send([syslog(line) for line in lines])


def syslog(line: bytes) -> bytes:
    """Returns an RFC 5424 message whose text is the event's JSON."""
    event = json.loads(line)
    priority = 8 * _FACILITY_USER + _SEVERITIES.get(event["level"], 6)
    host, name = (re.sub(r"[^!-~]", "_", event[key]) or "-" for key in ("node", "event"))
    header = f"<{priority}>1 {event['timestamp']} {host[:255]} ddpwatch {os.getpid()} {name[:32]} -"
    return header.encode() + b" " + line


def _raise_pending(connection: socket.socket) -> None:
    if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


class _TcpSender:
    """One message a line. A write succeeds even if the peer is gone, so it waits for the ACK."""

    def __init__(self, url: Url) -> None:
        self._address = url.host, url.port
        self._socket: socket.socket | None = None

    def send(self, lines: Sequence[bytes]) -> None:
        data = b"".join(line + b"\n" for line in lines)
        if self._socket:
            # An idle connection may have been cut, which says nothing about the collector.
            with contextlib.suppress(OSError):
                self._write(self._socket, data)
                return
        self._write(socket.create_connection(self._address, SEND_TIMEOUT_S), data)

    def _write(self, connection: socket.socket, data: bytes) -> None:
        reused = self._socket is not None
        self._socket = None
        try:
            if reused:
                _raise_if_closed(connection)
            connection.settimeout(SEND_TIMEOUT_S)
            connection.sendall(data)
            _await_acknowledgement(connection)
        except OSError:
            connection.close()
            raise
        self._socket = connection


def _raise_if_closed(connection: socket.socket) -> None:
    connection.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        if not connection.recv(1 << 16):
            raise ConnectionResetError(errno.ECONNRESET, "closed by the collector")


def _unacknowledged(connection: socket.socket) -> bool:
    try:
        return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
    except OSError:
        return False  # not every sandbox can tell


def _await_acknowledgement(connection: socket.socket) -> None:
    deadline = time.monotonic() + SEND_TIMEOUT_S
    while _unacknowledged(connection):
        _raise_pending(connection)
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)
    _raise_pending(connection)


def _send_udp(url: Url, lines: Sequence[bytes]) -> None:
    """Sends each message as one datagram."""
    *others, last = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_DGRAM)
    for family, _, _, _, address in others:
        with contextlib.suppress(OSError):
            return _send_datagrams(family, address, lines)
    return _send_datagrams(last[0], last[4], lines)


def _send_datagrams(family: int, address: tuple[object, ...], lines: Sequence[bytes]) -> None:
    with socket.socket(family, socket.SOCK_DGRAM) as connection:
        connection.settimeout(SEND_TIMEOUT_S)
        connection.connect(address)
        for line in lines:
            connection.send(line)
        time.sleep(0.02)
        _raise_pending(connection)
