"""Opens a rank's part of one set. What is not on its node, it gets from a rank that has it."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
from typing import Any

from ..peers import Peers
from ..state.encoding import Decoder
from . import parts
from .parts import Head, RescueError, SetName


class Part:
    """A head, and its sections mapped into memory. They stay valid if the files are deleted."""

    def __init__(self, head: Head, path: str) -> None:
        self.head = head
        self.path = path
        self.buffers: dict[str, Any] = {}
        self.others: list[Part] = []  # every rank's, at another world size

    def facts(self) -> dict[str, Any]:
        return dict(json.loads(self.buffers["facts"][:]))

    def state(self) -> Any:
        decoders = [Decoder(other.buffers, list) for other in self.others]
        return Decoder(self.buffers, lambda: decoders or _only_own()).state()


def _only_own() -> list[Decoder]:
    raise RescueError("a tensor is sharded in another way than it was when it was saved")


class Fetcher:
    """Every rank must make the same calls. `spool` is the folder for what a rank is sent."""

    def __init__(
        self, peers: Peers, name: SetName, world: int, folders: list[str], spool: str
    ) -> None:
        self._peers = peers
        self._name = name
        self._world = world
        self._folders = folders
        self._spool = spool
        self._own = peers.rank % world
        self._ranks = [self._own] if world == peers.size else list(range(world))
        self._parts: dict[int, Part] = {}
        self._by_digest: dict[str, str] | None = None
        self._error: str | None = None
        self._check_owner = False

    def fetch(self, sections: list[str] | None, *, check_owner: bool) -> Part | None:
        """Opens these sections, or all. Returns None if some rank's are nowhere to be found."""
        self._check_owner = check_owner
        if not self._parts and not self._fetch_heads():
            return None
        wanted = [
            (part, name, section)
            for part in self._parts.values()
            for name, section in part.head["sections"].items()
            if name not in part.buffers and (sections is None or name in sections)
        ]
        missing = [each for each in wanted if not self._map(*each)]
        missing = [] if self._error else missing
        needs = {section["sha256"] or "": section["size"] for _, _, section in missing}
        providers = self._providers(list(needs), lambda digest: self._locate(digest) is not None)
        for digest, provider, receivers in providers or ():
            self._pass_on(digest, provider, receivers, needs.get(digest))
        missing = [each for each in missing if not self._map(*each)]
        if missing and missing[0][0].head["nodes"] == 1:
            self._fail(parts.damaged(missing[0][0].path, "one of its files is missing"))
        if not self._agree(not missing):
            return None
        own = self._parts[self._own]
        own.others = list(self._parts.values()) if self._world != self._peers.size else []
        return own

    def _fail(self, error: Exception) -> None:
        if isinstance(error, OSError):
            error = parts.damaged(error.filename or self._spool, error.strerror or "")
        self._error = self._error or str(error)

    def _agree(self, has_all: bool) -> bool:
        places = sorted({part.head["place"] for part in self._parts.values()})
        error, whole = self._peers.decide([self._error, has_all, places], _outcome)
        if error:
            raise RescueError(error)
        return bool(whole)

    def _providers(self, needs: list[Any], has: Any) -> list[Any] | None:
        """Agrees on who sends what to how many ranks. Returns None if something is nowhere."""
        peers = self._peers
        counts = peers.decide(needs, _count)
        if not counts:
            return []
        offered = [name for name, _ in counts if name not in needs and has(name)]

        def assign(offers: list[list[Any]]) -> list[Any] | None:
            first = {name: rank for rank, names in enumerate(offers) for name in names}
            if any(name not in first for name, _ in counts):
                return None
            return [[name, first[name], count] for name, count in counts]

        return peers.decide(offered, assign)  # type: ignore[no-any-return]

    # Heads

    def _read_head(self, rank: int) -> Part | None:
        for folder in self._folders:
            path = f"{folder}/{self._name.head_file(rank)}"
            try:
                head = parts.read_head(path)
                for each in (folder, path) if self._check_owner else ():
                    parts.check_private(each)
                return Part(head, folder)
            except FileNotFoundError:
                continue
            except (OSError, RescueError) as error:
                self._fail(error)
        return None

    def _fetch_heads(self) -> bool:
        peers = self._peers
        found = {rank: self._read_head(rank) for rank in self._ranks}
        needs = [rank for rank, part in found.items() if part is None]
        for rank, provider, _ in self._providers(needs, self._read_head) or ():
            key = f"head/{self._name}/{rank}"
            if provider == peers.rank:
                part = self._read_head(rank)
                peers.put(key, part and part.head)
            elif rank in needs and (head := peers.get(key)):
                found[rank] = Part(head, self._spool)
        self._parts = {rank: part for rank, part in found.items() if part}
        return self._agree(len(self._parts) == len(found))

    # Sections

    def _locate(self, digest: str | None) -> str | None:
        """Finds a file on this node that has these bytes. It may be another rank's."""
        if not digest:
            return None
        for folder in (*self._folders, self._spool):
            if os.path.lexists(f"{folder}/{digest}"):
                return f"{folder}/{digest}"
        if self._by_digest is None:
            self._by_digest = {}
            for folder in self._folders:
                for rank in parts.sets_in(folder).get(self._name, ()):
                    with contextlib.suppress(OSError, RescueError):
                        head = parts.read_head(f"{folder}/{self._name.head_file(rank)}")
                        for section in head["sections"].values():
                            if os.path.lexists(path := f"{folder}/{section['file']}"):
                                self._by_digest[section["sha256"]] = path
        return self._by_digest.get(digest)

    def _map(self, part: Part, name: str, section: dict[str, Any]) -> bool:
        path: str | None = f"{part.path}/{section['file']}"
        if path is None or not os.path.lexists(path):
            path = self._locate(section["sha256"])
        if path is None:
            return False
        try:
            if self._check_owner:
                parts.check_private(path)
            part.buffers[name] = _mapped(path, section)
        except (OSError, RescueError) as error:
            self._fail(error)
        return name in part.buffers

    def _pass_on(self, digest: str, provider: int, receivers: int, size: int | None) -> None:
        """`size` is None unless this rank needs the section."""
        peers = self._peers
        key = f"section/{self._name}/{digest}"
        if size is not None:
            peers.put(f"{key}/size", size)
            chunks = peers.receive(key, size)
            try:
                parts.make_folder(self._spool)
                if (stored := parts.store(self._spool, chunks)["file"]) != digest:
                    parts.remove(f"{self._spool}/{stored}")
                    self._fail(parts.damaged(f"of rank {provider}", "its checksum is wrong"))
            except OSError as error:
                self._fail(RescueError(f"can't write to {self._spool} ({error.strerror})"))
                list(map(len, chunks))  # the sender waits until every chunk is taken
        elif provider == peers.rank:
            descriptor = parts.open_plain(self._locate(digest) or "")
            try:
                peers.send(key, parts.chunks_of(descriptor, peers.get(f"{key}/size")), receivers)
            finally:
                os.close(descriptor)


def _mapped(path: str, section: dict[str, Any]) -> mmap.mmap:
    descriptor = parts.open_plain(path)
    try:
        if os.fstat(descriptor).st_size < section["size"]:
            raise parts.damaged(path, "it has been cut short")
        buffer = mmap.mmap(descriptor, section["size"], access=mmap.ACCESS_COPY)
    finally:
        os.close(descriptor)
    if section["sha256"] and parts.digest_of([buffer]) != section["sha256"]:
        raise parts.damaged(path, "its checksum is wrong")
    return buffer


def _count(needs: list[list[Any]]) -> list[list[Any]]:
    names = sorted({name for each in needs for name in each})
    return [[name, sum(name in each for each in needs)] for name in names]


def _outcome(reports: list[list[Any]]) -> list[Any]:
    error = next((error for error, _, _ in reports if error), None)
    places = {place for _, _, each in reports for place in each}
    return [error, all(has_all for _, has_all, _ in reports) and len(places) == 1]
