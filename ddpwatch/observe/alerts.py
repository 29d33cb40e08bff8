"""How a probe wakes the loop, which sleeps for longer while every rank moves as usual."""

import contextlib
import secrets
import socket
import weakref


class Alerts:
    """An abstract datagram socket, on which a rank can bring the next tick forward.

    An alert carries nothing. So it does no harm that any process could send one, or that one is
    lost.
    """

    def __init__(self) -> None:
        self.name = f"ddpwatch-{secrets.token_hex(8)}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.socket.bind(f"\0{self.name}")
        weakref.finalize(self, self.socket.close)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(64):
                self.socket.recv(1)
