"""A message in the store: JSON that is versioned, bounded in size, encrypted and authenticated."""

from typing import TypeVar

from nacl.exceptions import CryptoError
from nacl.secret import Aead

from ddpwatch.model import decode, encode

T = TypeVar("T")
VERSION = 3
MAX_BYTES = 4 << 20  # half of what a TCPStore takes
_HEADER = b"ddpwatch %d\n" % VERSION


class Unreadable(ValueError):
    """Its message follows a node's name, as in "node 2 runs another version of ddpwatch"."""


class MessageCodec:
    """A message's key is authenticated too, so that one node's can't pass for another's."""

    def __init__(self, secret: bytes) -> None:
        self._cipher = Aead(secret)

    def seal(self, key: str, message: object) -> bytes:
        return _HEADER + self._cipher.encrypt(encode(message), key.encode())

    def open(self, key: str, data: bytes, kind: type[T]) -> T:
        if len(data) > MAX_BYTES:
            raise Unreadable("sent a message that is too large")
        if not data.startswith(_HEADER):
            raise Unreadable("runs another version of ddpwatch")
        try:
            body = self._cipher.decrypt(data[len(_HEADER) :], key.encode())
        except CryptoError:
            raise Unreadable("does not have this node's DDPWATCH_TOKEN") from None
        try:
            return decode(body, kind)
        except ValueError:
            raise Unreadable("sent a message that can't be read") from None
