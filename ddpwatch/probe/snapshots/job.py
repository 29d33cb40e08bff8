"""One call's folders in memory and on disk: finding them, marking them, and writing to them."""

from __future__ import annotations

import collections
import contextlib
import json
import os
from typing import Any

from ..hooks import reads
from .host import Host
from .identity import Identity
from .peers import Peers
from .state.encoding import Encoder
from .storage import parts
from .storage.finder import Finder, Found
from .storage.parts import Head, SetName
from .storage.writer import SHARED_FILE, SHARED_FOLDER, Writer


class JobFolder:
    """This rank's part in the snapshots of one call. `meet` makes it."""

    def __init__(
        self, host: Host, peers: Peers, identity: Identity, found: Found, nodes: dict[str, int]
    ) -> None:
        """`nodes` has the number of ranks on each."""
        self._host = host
        self.peers = peers
        self.nodes = nodes
        self.name = found.job
        memory, disk = (f"{root}/{found.job}" for root in (host.places.memory, host.places.disk))
        self.writer = Writer(memory, disk, peers.session, peers.rank, nodes[host.places.run])
        self._generation = found.generation
        self._whole: tuple[SetName, int, int] | None = None  # with its step, and progress by then
        self._kept: SetName | None = None
        with contextlib.suppress(OSError):
            parts.make_folder(memory, SHARED_FOLDER)
            for marker in (n for n in parts.names_in(memory) if n.startswith(parts.FINISHED)):
                parts.remove(f"{memory}/{marker}")
        self._leave_marker(f"{parts.USER}{host.process}")
        earlier = None if found.given else found.part
        facts = identity.facts
        if earlier:  # The job's first run had not read the job's own output yet.
            facts = {**facts, "files": earlier.facts()["files"]}
        self._facts = json.dumps(facts).encode()
        self._outputs = earlier.head["written"] if earlier else []
        self._constants = {
            "format": parts.FORMAT,
            "world": peers.size,
            "nodes": len(nodes),
            "run": host.places.run,
            "writer": host.process,
            "call": identity.call,
            "began": earlier.head["began"] if earlier else identity.began,
        }

    def set_name(self, number: int) -> SetName:
        return SetName(self._generation, number, self.peers.session)

    def write(self, encoder: Encoder, tree: bytes, place: str, step: int) -> Head:
        """Copies the sections. The part counts once its head is committed."""
        outputs = list(dict.fromkeys([*self._outputs, *reads.written, *self._host.saved_paths()]))
        return {
            **self._constants,
            "step": step,
            "place": place,
            "sharded": encoder.sharded,
            "written": outputs[-2 * reads.MAX_WRITTEN :],
            "sections": self.writer.write(encoder, {"tree": tree, "facts": self._facts}),
        }

    def note_whole(self, name: SetName, step: int, progress: int, *, keep: bool) -> None:
        self._whole = name, step, progress
        self._kept = name if keep else self._kept

    def describe(self) -> dict[str, Any]:
        name, step, progress = self._whole or (None, None, 0)
        return {
            "job": self.name,
            "whole": name and str(name),
            "step": step,
            "progress": progress,
            "kept": self._kept and str(self._kept),
            "on_disk": not self.writer.in_memory,
        }

    def mark_finished(self) -> None:
        """Tells the watchdog that the loop has run to its end."""
        self._leave_marker(f"{parts.FINISHED}{self._host.places.attempt}.{self.peers.rank}")

    def mark_retired(self) -> None:
        """Tells the watchdog that another loop has followed, so that it can free the memory."""
        self._leave_marker(f"{parts.RETIRED}{self.peers.session}.{self.peers.rank}")
        with contextlib.suppress(OSError):
            os.unlink(f"{self.writer.memory}/{parts.USER}{self._host.process}")

    def _leave_marker(self, name: str) -> None:
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            os.close(os.open(f"{self.writer.memory}/{name}", flags, SHARED_FILE))


def meet(
    host: Host, identity: Identity, refusal: str | None, least_step: int = 0, *, load: bool = True
) -> tuple[JobFolder, Found] | str:
    """Every rank must call it. Returns the first refusal of any, or raises RescueError on all."""
    peers = Peers(None if load else 60.0)
    peers.meet()
    proposed = f"{identity.family}.{identity.prefix}"
    alias = f"{host.places.memory}/{parts.ALIAS}{proposed}"
    own = [refusal, proposed, _read_alias(alias), host.places.run]
    refusal, name, nodes = peers.decide(own, _first_meeting)
    if refusal:
        return str(refusal)
    with contextlib.suppress(OSError):
        if len(nodes) > 1:
            os.symlink(name, alias)
    found = Finder(peers, host.places, identity, name).find(least_step, load=load)
    if found.news:
        host.note("failed", host.places.disk, None, found.news)
    return JobFolder(host, peers, identity, found, nodes), found


def _read_alias(path: str) -> str | None:
    """Returns the name that this call had in an earlier attempt.

    It was that attempt's rank 0 that proposed it, whose node may work in another folder.
    """
    with contextlib.suppress(OSError):
        return os.readlink(path)
    return None


def _first_meeting(offers: list[list[Any]]) -> list[Any]:
    refusals, proposals, aliases, runs = zip(*offers)
    name = next(filter(None, aliases), proposals[0])
    return [next(filter(None, refusals), None), name, collections.Counter(runs)]
