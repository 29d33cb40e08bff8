"""Keeps each rank's small state on a second node, so that a job can outlive a node.

The large sections stay where they are. Their digests tell which survivor has the same bytes.
"""

from __future__ import annotations

from ..peers import Peers
from ..state.encoding import OWN
from . import parts
from .parts import Head, SetName
from .writer import SHARED_FILE, Writer

SMALL_SECTIONS = ("facts", "tree", OWN)
MAX_BYTES = 16 << 20


class Ward:
    """Hands this rank's small state out, and takes that of rank `other`, on another node."""

    def __init__(self, peers: Peers, writer: Writer, other: int) -> None:
        self._peers = peers
        self._writer = writer
        self._other = other
        self._posted = 0  # the number of the last round whose part was handed out
        self._sent: set[str] = set()  # sections that the other node has from the last whole set
        self._kept: list[str] = []  # the files of the ward's part of the last whole set
        self._new: tuple[set[str], list[str]] = (set(), [])

    def _file(self, digest: str) -> str:
        return f"{self._peers.session}.ward{self._other}.{digest}"

    def exchange(self, name: SetName, head: Head | None) -> bool:
        """Returns False while the other rank has not posted its part."""
        peers = self._peers
        if self._posted != name.number:
            self._posted = name.number
            self._post(name, head)
        key = f"ward/{name.number}/{self._other}"
        if not peers.has(key):
            return False
        other, pieces = peers.get(key)
        folder = self._writer.memory
        names = []
        for digest, count in pieces.items():
            names += (chunks := [f"{key}/{digest}/{n}" for n in range(count)])
            data = b"".join(map(peers.get_bytes, chunks))
            parts.write_file(
                f"{folder}/{self._file(digest)}", data, durable=False, mode=SHARED_FILE
            )
        peers.forget(key, *names)
        if other:
            for section in other["sections"].values():
                section["file"] = self._file(section["sha256"])
            head_file = name.head_file(self._other)
            data = parts.head_bytes({**other, "ward": True})
            parts.write_file(f"{folder}/{head_file}", data, durable=False, mode=SHARED_FILE)
            self._new[1].extend([head_file, *(s["file"] for s in other["sections"].values())])
        return True

    def _post(self, name: SetName, head: Head | None) -> None:
        key = f"ward/{name.number}/{self._peers.rank}"
        pieces = {}
        self._new = (set(), [])
        if head:
            self._writer.add_digests(head)
            self._writer.commit(name, head)
            small = [s for kind, s in head["sections"].items() if kind in SMALL_SECTIONS]
            small = small if sum(section["size"] for section in small) <= MAX_BYTES else []
            self._new[0].update(section["sha256"] for section in small)
            for section in (s for s in small if s["sha256"] not in self._sent):
                data = self._writer.read(section)
                digest = section["sha256"]
                starts = range(0, len(data), parts.CHUNK_BYTES)
                for number, start in enumerate(starts):
                    chunk = data[start : start + parts.CHUNK_BYTES]
                    self._peers.put_bytes(f"{key}/{digest}/{number}", chunk)
                pieces[digest] = len(starts)
        self._peers.put(key, [head, pieces])

    def settle(self, whole: bool) -> None:
        sent, files = self._new
        stale = set(self._kept) - set(files) if whole else set(files) - set(self._kept)
        for file in stale:
            parts.remove(f"{self._writer.memory}/{file}")
        if whole:
            self._sent = sent
            self._kept = files
