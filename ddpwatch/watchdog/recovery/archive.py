"""Copies snapshots from memory to disk, and deletes the rescues that are no longer needed.

Everything here may block on a disk, so it runs off the loop's thread. The job can write anything
into these folders, so heads are checked and no link is followed.
"""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ddpwatch.probe.snapshots.storage import parts
from ddpwatch.probe.snapshots.storage.parts import Head, RescueError, SetName

MAX_UNCONFIRMED = 3  # sets kept by a node that can't see whether the other nodes have theirs
ABANDONED_AFTER_S = 6 * 3600


@dataclass(frozen=True, slots=True)
class Rescue:
    """One set on disk. `heads` has the ranks that this node can see."""

    folder: Path
    name: SetName
    heads: dict[int, Head]

    @property
    def step(self) -> int:
        return int(next(iter(self.heads.values()))["step"])

    @property
    def size(self) -> int:
        sections = (each for head in self.heads.values() for each in head["sections"].values())
        return sum({section["file"]: section["size"] for section in sections}.values())


def _heads(folder: Path, name: SetName, ranks: list[int]) -> dict[int, Head]:
    found = {}
    for rank in ranks:
        with contextlib.suppress(FileNotFoundError):
            found[rank] = parts.read_head(str(folder / name.head_file(rank)))
    return found


def _is_whole(heads: dict[int, Head]) -> bool:
    facts = {(head["world"], head["place"]) for head in heads.values()}
    return len(facts) == 1 and facts.pop()[0] == len(heads)


def _files(heads: dict[int, Head]) -> set[str]:
    return {section["file"] for head in heads.values() for section in head["sections"].values()}


def newest(folder: Path) -> Rescue | None:
    """Returns the newest set in a job's folder that is whole, or may be with other nodes' parts."""
    for name, ranks in sorted(parts.sets_in(str(folder)).items(), reverse=True):
        heads = _heads(folder, name, ranks)
        if _is_whole(heads) or any(head["nodes"] > 1 for head in heads.values()):
            return Rescue(folder, name, heads)
    return None


class RescueArchive:
    """`memory` and `disk` each hold a folder for every job. Use it from one thread at a time."""

    def __init__(self, memory: Path, disk: Path) -> None:
        self.memory = memory
        self.disk = disk
        self.moved_at = 0.0  # when a write last made progress

    def jobs(self) -> list[str]:
        """Lists the jobs that this run has started on this node."""
        return sorted(filter(parts.JOB_NAME.fullmatch, parts.names_in(str(self.memory))))

    def has_finished(self, job: str) -> bool:
        names = parts.names_in(str(self.memory / job))
        return any(name.startswith(parts.FINISHED) for name in names)

    def is_void(self, job: str) -> bool:
        """Says whether it has no whole set, as after a failure during the first snapshot."""
        with contextlib.suppress(OSError, RescueError):
            return newest(self.memory / job) is None and newest(self.disk / job) is None
        return False

    def is_retired(self, job: str) -> bool:
        """Says whether the job still holds memory, though all ranks have begun another loop."""
        folder = self.memory / job
        names = parts.names_in(str(folder))
        sets = parts.sets_in(str(folder))
        if not sets or not any(name.startswith(parts.RETIRED) for name in names):
            return False
        heads = _heads(folder, last := max(sets), sets[last])
        own = (rank for rank, head in heads.items() if not head.get("ward"))
        return all(f"{parts.RETIRED}{last.session}.{rank}" in names for rank in own)

    def size_in_memory(self, job: str) -> int:
        size = 0
        for path in (self.memory / job).iterdir():
            with contextlib.suppress(FileNotFoundError):  # the ranks replace their files meanwhile
                size += path.lstat().st_size
        return size

    def free(self, job: str) -> None:
        """Deletes a retired job's snapshots from memory."""
        names = parts.names_in(str(self.memory / job))
        sessions = {name.split(".")[1] for name in names if name.startswith(parts.RETIRED)}
        for name in sorted(names, key=lambda name: not name.endswith(".json")):
            if any(session in name for session in sessions):
                parts.remove(str(self.memory / job / name))

    def write(self, job: str, wanted: str | None = None, since: str | None = None) -> Rescue | None:
        """Writes the set `wanted` if it is still there, or else the newest whole one.

        A node can't always see which set is whole. It then writes all from `since` on.
        """
        memory = self.memory / job
        disk = self.disk / job
        in_memory = parts.sets_in(str(memory))
        on_disk = parts.sets_in(str(disk))
        for name in sorted(in_memory, key=lambda name: (str(name) == wanted, name), reverse=True):
            with contextlib.ExitStack() as locks:
                heads = _lock(locks, memory, name, in_memory[name])
                is_whole = _is_whole(_heads(disk, name, on_disk.get(name, [])) | heads)
                is_spread = any(head["nodes"] > 1 for head in heads.values())
                if not (is_whole or is_spread):
                    continue
                parts.make_folder(str(disk))
                locks.enter_context(parts.draft(str(disk)))  # it tells `sweep` that we were killed
                if not self._write_set(memory, disk, name, heads):
                    continue
            if str(name) in (wanted, since) or not is_spread:
                break
        self.prune(job)
        return newest(disk)

    def _write_set(self, memory: Path, disk: Path, name: SetName, heads: dict[int, Head]) -> bool:
        stored = {}
        for rank, head in heads.items():
            if not (disk / name.head_file(rank)).exists() or not head.get("ward"):
                with contextlib.suppress(FileNotFoundError):
                    stored[rank] = self._store_sections(memory, disk, head)
        # A rank that is told to stop writes over its older part, even if we are reading that.
        if not all((memory / name.head_file(rank)).exists() for rank in heads):
            return False
        for rank, head in stored.items():
            data = parts.head_bytes(head)
            parts.write_file(str(disk / name.head_file(rank)), data, durable=True)
        _sync(disk)
        return True

    def _store_sections(self, memory: Path, disk: Path, head: Head) -> Head:
        sections = {}
        for kind, section in head["sections"].items():
            if head.get("ward") and not (memory / section["file"]).exists():
                sections[kind] = {**section, "file": section["sha256"]}  # its own node writes it
            else:
                sections[kind] = self._store(memory, disk, section)
        return {**{key: head[key] for key in head.keys() - {"ward"}}, "sections": sections}

    def _store(self, memory: Path, disk: Path, section: dict[str, Any]) -> dict[str, Any]:
        descriptor = parts.open_plain(str(memory / section["file"]))

        def read() -> Iterator[bytes]:
            for chunk in parts.chunks_of(descriptor, section["size"]):
                self.moved_at = time.monotonic()
                yield chunk

        try:
            if os.fstat(descriptor).st_size < section["size"]:
                raise parts.damaged(str(memory), "a file has been cut short")
            digest = section["sha256"] or parts.digest_of(read())
            with contextlib.suppress(FileNotFoundError):
                if (disk / digest).lstat().st_size == section["size"]:
                    return {**section, "file": digest, "sha256": digest}
            return parts.store(str(disk), read())
        finally:
            os.close(descriptor)

    def prune(self, job: str) -> None:
        """Deletes the sets that a newer whole one has replaced, and what a killed writer left."""
        folder = self.disk / job
        names = set(parts.names_in(str(folder)))
        sets = sorted(parts.sets_in(str(folder)).items(), reverse=True)
        try:
            heads = [_heads(folder, name, ranks) for name, ranks in sets]
        except RescueError:
            return  # what is damaged is kept, with whatever it may refer to
        whole = [n for n, each in enumerate(heads) if _is_whole(each) and _files(each) <= names]
        kept = {*range(min([*whole, MAX_UNCONFIRMED])), *whole[:1]}
        needed = {file for n in kept if n < len(heads) for file in _files(heads[n])}
        for n in set(range(len(sets))) - kept:
            name, ranks = sets[n]
            for file in (*map(name.head_file, ranks), *(_files(heads[n]) - needed)):
                parts.remove(str(folder / file))
        _remove_abandoned(folder, needed)

    def remove_unfinished(self, job: str) -> None:
        """Once the ranks have gone, deletes what a trainer had begun to write and no head names."""
        with contextlib.suppress(OSError, RescueError):
            named: set[str] = set()
            for folder in (self.memory / job, self.disk / job):
                for name, ranks in parts.sets_in(str(folder)).items():
                    heads = _heads(folder, name, ranks).values()
                    if any(head["nodes"] > 1 for head in heads):
                        return  # the other nodes may have gone on
                    named.update(each for head in heads for each in head.get("folders", ()))
            for path in (self.disk / job).glob(f"{parts.CHECKPOINT}*"):
                if path.name not in named:
                    shutil.rmtree(path, ignore_errors=True)

    def sweep(self) -> None:
        """Deletes what an earlier run left when it was killed in the middle of a write."""
        with contextlib.suppress(OSError):
            remove_drafts(self.disk)
            for job in filter(parts.JOB_NAME.fullmatch, parts.names_in(str(self.disk))):
                with contextlib.suppress(OSError, RescueError):  # another user's, or damaged
                    if remove_drafts(self.disk / job) and newest(self.disk / job) is None:
                        shutil.rmtree(self.disk / job)

    def delete(self, job: str) -> None:
        for root in (self.disk, self.memory):
            shutil.rmtree(root / job, ignore_errors=True)


def _lock(
    locks: contextlib.ExitStack, folder: Path, name: SetName, ranks: list[int]
) -> dict[int, Head]:
    """Reads the heads, and keeps the ranks from writing over their parts meanwhile."""
    for rank in ranks:
        with contextlib.suppress(FileNotFoundError):
            descriptor = parts.open_plain(str(folder / name.head_file(rank)))
            locks.callback(os.close, descriptor)
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return _heads(folder, name, ranks)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_drafts(folder: Path) -> bool:
    """Deletes the half-written files of dead processes of this host. Says if there were any."""
    found = False
    for name in parts.names_in(str(folder)):
        pid, _, host = [*name.removeprefix(parts.DRAFT).split(".", 2), "", ""][:3]
        is_ours = name.startswith(parts.DRAFT) and host == os.uname().nodename and pid.isdecimal()
        if is_ours and not _is_alive(int(pid)):
            with contextlib.suppress(OSError):
                (folder / name).unlink()
                found = True
    return found


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess, OverflowError):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _remove_abandoned(folder: Path, needed: set[str]) -> None:
    """Ages are measured on the file system's own clock, against the folder's last change."""
    remove_drafts(folder)
    for name in set(parts.names_in(str(folder))) - needed:
        if name.startswith(parts.DRAFT) or parts.DIGEST.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):
                if folder.stat().st_mtime - (folder / name).lstat().st_mtime > ABANDONED_AFTER_S:
                    (folder / name).unlink()
