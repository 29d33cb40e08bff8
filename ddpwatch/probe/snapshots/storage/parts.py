"""How snapshots are stored. The ranks and the watchdog both use this, and it needs no torch.

Each job has a folder. One rank's *part* of a snapshot is a small JSON *head*, which names the
files of its *sections*. The parts that all ranks took at one boundary are a *set*. A head is
written last, so a part that has one is whole.

In memory, a section's file is written over by later snapshots. On disk it is named after its
SHA-256, so what is equal on several ranks, or in several snapshots, is stored once.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import stat
from typing import Any, Dict, Iterable, Iterator, NamedTuple

FORMAT = 1
CHUNK_BYTES = 4 << 20
MAX_HEAD_BYTES = 1 << 20
ALIAS = ".alias."  # a link from the name that a node proposes to the one that the job has
JOB_NAME = re.compile(r"[\w-]{1,40}\.[0-9a-f]{8}\.[0-9a-f]{12}\.[0-9a-f]{6}", re.ASCII)
DIGEST = re.compile(r"[0-9a-f]{64}")
DRAFT = ".draft."
# These begin the names of marker files in a job's folder in memory.
FINISHED = "finished."  # the loop has run to its end
RETIRED = "retired."  # the rank has gone on to another loop
USER = "user."  # the rest of the name is that of a process which takes snapshots there
CHECKPOINT = "checkpoint."  # begins the name of a folder that a trainer has written into
MARKERS = (DRAFT, FINISHED, RETIRED, USER)
_HEAD = re.compile(r"([0-9]{1,9})-([0-9]{1,12})-([0-9a-f]{8})\.rank([0-9]{1,7})\.json")
_SECTION_FILE = re.compile(r"\w[\w.-]{0,100}", re.ASCII)
_HEAD_FIELDS = {"world": int, "nodes": int, "step": int, "run": str, "place": str, "sections": dict}

Head = Dict[str, Any]


class RescueError(RuntimeError):
    """Its message is for the user. It gives the cause, and the fix if there is one."""


def damaged(path: str, reason: str) -> RescueError:
    return RescueError(
        f"the rescue {path} is damaged ({reason}). It is kept; move it away to go on without it"
    )


class SetName(NamedTuple):
    """Later sets sort after earlier ones, and no clock is involved."""

    generation: int  # how many times the job's loop has been started
    number: int
    session: str  # random, so that parts of different starts are never mixed

    def __str__(self) -> str:
        return f"{self.generation}-{self.number}-{self.session}"

    def head_file(self, rank: int) -> str:
        return f"{self}.rank{rank}.json"


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def sets_in(folder: str) -> dict[SetName, list[int]]:
    """Lists the ranks that have a head in the folder, for each set."""
    found: dict[SetName, list[int]] = {}
    for match in filter(None, map(_HEAD.fullmatch, names_in(folder))):
        found.setdefault(SetName(int(match[1]), int(match[2]), match[3]), []).append(int(match[4]))
    return {name: sorted(ranks) for name, ranks in found.items()}


def open_plain(path: str) -> int:
    """Opens a regular file for reading. It follows no link, and does not wait for a pipe."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise damaged(path, "it is not a plain file")
    return descriptor


def chunks_of(descriptor: int, size: int) -> Iterator[bytes]:
    for offset in range(0, size, CHUNK_BYTES):
        yield os.pread(descriptor, min(CHUNK_BYTES, size - offset), offset)


def read_file(path: str, most: int) -> bytes:
    descriptor = open_plain(path)
    try:
        return b"".join(chunks_of(descriptor, min(most, os.fstat(descriptor).st_size)))
    finally:
        os.close(descriptor)


def _is_section(section: Any) -> bool:
    digest = section["sha256"]
    named = _SECTION_FILE.fullmatch(section["file"]) and (not digest or DIGEST.fullmatch(digest))
    return bool(named) and type(section["size"]) is int and section["size"] >= 0


def _seal(head: Head) -> str:
    return hashlib.sha256(json.dumps(head, sort_keys=True).encode()).hexdigest()


def head_bytes(head: Head) -> bytes:
    return json.dumps({**head, "seal": _seal(head)}).encode()


def parse_head(data: bytes, path: str) -> Head:
    try:
        head: Head = json.loads(data)
        if head["format"] > FORMAT:
            raise RescueError(f"{path} has format {head['format']}; upgrade ddpwatch to read it")
        sealed = head.pop("seal") == _seal(head)
        typed = all(type(head[name]) is kind for name, kind in _HEAD_FIELDS.items())
        if sealed and typed and all(map(_is_section, head["sections"].values())):
            return head
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise damaged(path, "it has been changed or cut short")


def read_head(path: str) -> Head:
    return parse_head(read_file(path, MAX_HEAD_BYTES), path)


def make_folder(path: str, mode: int = 0o700) -> None:
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path), mode)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, mode)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def write_all(descriptor: int, data: Any) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


@contextlib.contextmanager
def draft(folder: str, mode: int = 0o600) -> Iterator[tuple[int, str]]:
    """Yields a new file's descriptor and path. The file is deleted unless it has been renamed."""
    path = f"{folder}/{DRAFT}{os.getpid()}.{os.urandom(4).hex()}.{os.uname().nodename}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    try:
        yield descriptor, path
    finally:
        try:
            os.close(descriptor)
        finally:
            remove(path)


def write_file(path: str, data: bytes, *, durable: bool, mode: int = 0o600) -> None:
    with draft(os.path.dirname(path), mode) as (descriptor, temporary):
        write_all(descriptor, data)
        if durable:
            os.fsync(descriptor)
        os.replace(temporary, path)


def digest_of(chunks: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def store(folder: str, chunks: Iterable[Any]) -> dict[str, Any]:
    """Writes a section to disk under its digest, and returns its entry for the head."""
    digest = hashlib.sha256()
    size = 0
    with draft(folder) as (descriptor, temporary):
        for chunk in chunks:
            digest.update(chunk)
            write_all(descriptor, chunk)
            size += len(chunk)
        os.fsync(descriptor)
        name = digest.hexdigest()
        os.replace(temporary, f"{folder}/{name}")
    return {"file": name, "size": size, "sha256": name}


def check_private(path: str) -> None:
    """Raises RescueError if another user could have written the file or folder."""
    status = os.stat(path)
    # Kubernetes makes a pod's volume writable by the pod's own group whenever it mounts it.
    others = 0o002 if "KUBERNETES_SERVICE_HOST" in os.environ else 0o022
    if status.st_uid not in (os.geteuid(), 0):
        raise RescueError(
            f"the rescue {path} belongs to another user, so it is not loaded. It is kept; if you"
            " trust it, make a copy of your own and give that to --resume-from"
        )
    if status.st_mode & others:
        raise RescueError(
            f"other users can write to the rescue {path}, so it is not loaded. It is kept; if you"
            " trust it, run `chmod -R go-w` on it"
        )
