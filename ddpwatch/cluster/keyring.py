"""The secret that a job's nodes share, and how a node comes by it.

With DDPWATCH_TOKEN it follows from that. Otherwise the first node to come makes one up, and posts
its public key, which every node then keeps. A node that takes a free place posts a public key of
its own, and is sent the secret in a box that only it can open. A spare gets it with its seat.
"""

import contextlib
import hashlib
import hmac
import secrets
from collections.abc import Iterable
from typing import TypeVar

from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey
from nacl.signing import SigningKey, VerifyKey

from ddpwatch.cluster.codec import VERSION, MessageCodec
from ddpwatch.cluster.store import BLANK, Store
from ddpwatch.model import decode, encode

T = TypeVar("T")
KEY_BYTES = 32


def _digest(data: bytes, key: bytes = b"") -> bytes:
    return hashlib.blake2b(data, digest_size=KEY_BYTES, key=key).digest()


class Keyring:
    """It lasts for as long as the store does. Only a connection's thread uses the store."""

    def __init__(self, job: str, token: str | None) -> None:
        self._token = _digest(token.encode(errors="surrogateescape")) if token else None
        # Nodes that can't read each other must not contend for one ClusterState.
        dialect = _digest(b"dialect", self._token).hex()[:8] if self._token else ""
        self.dialect = f"{VERSION}{dialect}"
        self.prefix = f"ddpwatch/{job}/keys-{self.dialect}"
        self._own = PrivateKey.generate()
        self._job_key: VerifyKey | None = None
        self._secret: bytes | None = None
        self._signer: SigningKey | None = None
        self._granted: dict[int, bytes] = {}
        self._store_restarts = 0
        self.codec: MessageCodec | None = None
        self.is_founder = False
        self.is_closed = False  # every place has been taken, for good
        if self._token:
            self.take(self._token)

    @property
    def has_token(self) -> bool:
        return self._token is not None

    @property
    def secret(self) -> bytes:
        assert self._secret
        return self._secret

    def take(self, secret: bytes) -> None:
        self._secret = secret
        self._signer = SigningKey(_digest(b"signing", secret))
        self._job_key = self._signer.verify_key
        self.codec = MessageCodec(_digest(b"messages", secret))

    # Nodes

    def enter(self, store: Store, index: int, store_restarts: int) -> MessageCodec | None:
        """Returns None until this node has the secret. A new store may come with a new one."""
        if self._token:
            return self.codec
        if self._job_key is None or store_restarts > self._store_restarts:
            self._store_restarts = store_restarts
            self._found(store)
        if self.codec is None and self._job_key:
            store.write({f"{self.prefix}/applicant/{index}": bytes(self._own.public_key)})
            (grant,) = store.read([f"{self.prefix}/grant/{index}"])
            if secret := self.open_from_job(grant, bytes):
                self.take(secret)
        return self.codec

    def _found(self, store: Store) -> None:
        self.take(self._secret or secrets.token_bytes(KEY_BYTES))
        ours = bytes(self._job_key or b"")
        store.read([key := f"{self.prefix}/job"])
        stored = store.swap(key, BLANK, ours)
        self.is_founder = stored == ours
        self._granted = {}
        if not self.is_founder:
            self._secret = self._signer = self.codec = None
            self._job_key = VerifyKey(stored) if len(stored) == KEY_BYTES else None

    def admit(self, store: Store, free: Iterable[int]) -> None:
        """Sends the secret to whoever has applied for one of these places."""
        indexes = [] if self._token or self.is_closed else list(free)
        applied = store.read([f"{self.prefix}/applicant/{index}" for index in indexes])
        grants = {}
        for index, public in zip(indexes, applied, strict=True):
            if len(public) == KEY_BYTES and self._granted.get(index) != public:
                self._granted[index] = public
                with contextlib.suppress(CryptoError):
                    grants[f"{self.prefix}/grant/{index}"] = self.seal_for(public, self.secret)
        if grants:
            store.write(grants)

    def _box_with(self, public: bytes) -> Box:
        assert self._signer
        return Box(self._signer.to_curve25519_private_key(), PublicKey(public))

    def seal_for(self, public: bytes, message: object) -> bytes:
        return bytes(self._box_with(public).encrypt(encode(message)))

    def open_from_spare(self, data: bytes, kind: type[T]) -> tuple[bytes, T] | None:
        """Returns the spare's public key too. With a token, only a spare that has it is heard."""
        public = data[:KEY_BYTES]
        proof = data[KEY_BYTES : 2 * KEY_BYTES]
        with contextlib.suppress(CryptoError, ValueError):
            if hmac.compare_digest(proof, _digest(public, self._token or b"")):
                return public, decode(self._box_with(public).decrypt(data[2 * KEY_BYTES :]), kind)
        return None

    def sign(self, message: object) -> bytes:
        """Anyone can read it, and only the job's nodes can have written it."""
        assert self._signer
        return bytes(self._signer.sign(encode(message)))

    # Spares, and nodes that have yet to be admitted

    def learn_job_key(self, store: Store) -> bool:
        if self._job_key is None:
            (stored,) = store.read([f"{self.prefix}/job"])
            self._job_key = VerifyKey(stored) if len(stored) == KEY_BYTES else None
        return self._job_key is not None

    def _box_with_job(self) -> Box:
        assert self._job_key
        return Box(self._own, self._job_key.to_curve25519_public_key())

    def seal_for_job(self, message: object) -> bytes:
        public = bytes(self._own.public_key)
        proof = _digest(public, self._token or b"")
        return public + proof + bytes(self._box_with_job().encrypt(encode(message)))

    def open_from_job(self, data: bytes, kind: type[T]) -> T | None:
        with contextlib.suppress(CryptoError, ValueError):
            return decode(self._box_with_job().decrypt(data), kind)
        return None

    def verify(self, data: bytes, kind: type[T]) -> T | None:
        assert self._job_key
        with contextlib.suppress(CryptoError, ValueError):
            return decode(self._job_key.verify(data), kind)
        return None
