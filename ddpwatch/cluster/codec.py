"""A message in the store: versioned JSON, bounded in size, and signed if there is a token."""

import hashlib
import hmac
from typing import TypeVar

import msgspec

from ddpwatch.model import decode, encode

T = TypeVar("T")
VERSION = 2
MAX_BYTES = 4 << 20  # half of what a TCPStore takes


class Unreadable(ValueError):
    """Its message follows a node's name, as in "node 2 runs another version of ddpwatch"."""


class _Envelope(msgspec.Struct):
    version: int
    body: msgspec.Raw
    signature: str = ""


class MessageCodec:
    def __init__(self, token: str | None) -> None:
        self._token = (token or "").encode(errors="surrogateescape")
        # Nodes that can't read each other must not contend for one ClusterState.
        self.dialect = f"{VERSION}{self._sign('dialect', b'')[:8]}"

    def seal(self, key: str, message: object) -> bytes:
        body = encode(message)
        return encode(_Envelope(VERSION, msgspec.Raw(body), self._sign(key, body)))

    def open(self, key: str, data: bytes, kind: type[T]) -> T:
        if len(data) > MAX_BYTES:
            raise Unreadable("sent a message that is too large")
        try:
            envelope = decode(data, _Envelope)
            if envelope.version != VERSION:
                raise Unreadable("runs another version of ddpwatch")
            body = bytes(envelope.body)
            if not hmac.compare_digest(envelope.signature.encode(), self._sign(key, body).encode()):
                raise Unreadable("does not have this node's DDPWATCH_TOKEN")
            return decode(body, kind)
        except Unreadable:
            raise
        except ValueError:
            raise Unreadable("sent a message that can't be read") from None

    def _sign(self, key: str, body: bytes) -> str:
        """The key is signed too, so that one node's message can't be passed off as another's."""
        if not self._token:
            return ""
        return hmac.new(self._token, key.encode() + b"\0" + body, hashlib.sha256).hexdigest()
