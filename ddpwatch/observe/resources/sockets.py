"""Bytes moved by each TCP socket, from the kernel's sock_diag. /proc/PID/io leaves them out."""

import socket
import struct
from collections.abc import Iterator

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_DUMP = 0x301
_ERROR = 2
_DONE = 3
_INET_DIAG_INFO = 2
_CONNECTED = 0xFFF & ~(1 << 6 | 1 << 10)  # not TIME_WAIT or LISTEN
_MESSAGE_BYTES = 72  # struct inet_diag_msg
_BYTES_ACKED = 120  # offset in struct tcp_info; bytes_received follows


def socket_bytes(ignore_port: int | None) -> dict[int, int] | None:
    """Counts them by inode, or returns None if the kernel won't say.

    `ignore_port` is the store's, which torch polls.
    """
    found: dict[int, int] = {}
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
            link.settimeout(0.5)
            for family in (socket.AF_INET, socket.AF_INET6):
                for message in _dump(link, family):
                    unread, _, _, inode = struct.unpack_from("=4I", message, 56)
                    moved = _moved(message)
                    ports = struct.unpack_from("!2H", message, 4)
                    if moved is not None and ignore_port not in ports:
                        # A slow reader of a full buffer is working too.
                        found[inode] = moved - unread
    except (OSError, struct.error):
        return found or None
    return found


def _dump(link: socket.socket, family: int) -> Iterator[bytes]:
    wanted = 1 << _INET_DIAG_INFO - 1
    body = struct.pack("=4BI48x", family, socket.IPPROTO_TCP, wanted, 0, _CONNECTED)
    header = struct.pack("=I2H2I", 16 + len(body), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP, 0, 0)
    link.send(header + body)
    while True:
        data = link.recv(1 << 16)
        offset = 0
        while offset < len(data):
            length, kind = struct.unpack_from("=IH", data, offset)
            if kind == _ERROR:
                raise OSError("sock_diag refused the request")
            if kind == _DONE:
                return
            yield data[offset + 16 : offset + length]
            offset += max(16, length + 3 & ~3)


def _moved(message: bytes) -> int | None:
    offset = _MESSAGE_BYTES
    while offset + 4 <= len(message):
        length, kind = struct.unpack_from("=2H", message, offset)
        if kind == _INET_DIAG_INFO and length >= 4 + _BYTES_ACKED + 16:
            return int(sum(struct.unpack_from("=2Q", message, offset + 4 + _BYTES_ACKED)))
        offset += max(4, length + 3 & ~3)
    return None
