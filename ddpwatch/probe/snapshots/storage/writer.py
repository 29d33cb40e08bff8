"""Copies a rank's state into memory that outlives it, or to disk where that does not fit."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
from typing import Any, Iterator

from ...system.memory_limits import MemoryLimits
from ..state.encoding import ALIGNMENT, FROZEN, LARGE_BYTES, TENSOR_SECTIONS, Encoder, Entry, view
from ..state.models import torch
from . import parts
from .parts import Head, SetName

SHARED_FILE = 0o660  # as the reports are: a sidecar may be in our group
SHARED_FOLDER = 0o770
MAX_SHARE = 0.5  # of the memory that is free, and of the room in /dev/shm
SMALL_BYTES = 4 << 20  # less than this is not worth a look at the cgroups
_BLOCK_WORDS = 509  # a prime, so that no tensor's rows line up with it
_BLOCKS_AT_A_TIME = 2048


def _checksums(data: Any) -> Any:
    """Sums the bits by rows and by columns, on the device. Two values can't swap unnoticed."""
    words = data.reshape(-1).view(torch().int64)
    whole = len(words) - len(words) % _BLOCK_WORDS
    blocks = words[:whole].view(-1, _BLOCK_WORDS).split(_BLOCKS_AT_A_TIME)
    sums = [block.sum(dimension) for block in blocks for dimension in (0, 1)]
    return torch().cat([*sums, words[whole:]]).cpu()


class Frozen:
    """Finds the large untrained parameters that have not changed, which are copied only once.

    A write through `.data`, as to a moving average, leaves no trace but the values. So they are
    summed at each snapshot, and a tensor that has changed once is always copied from then on.
    """

    def __init__(self) -> None:
        self._sums: dict[object, Any] = {}
        self._changed: set[int] = set()
        self.found: list[object] = []  # in the snapshot that is being laid out

    def includes(self, data: Any) -> bool:
        if type(data) is not torch().Tensor or data.is_quantized or data.is_sparse:
            return False
        size = data.numel() * data.element_size()
        address = data.data_ptr()
        plain = data.is_contiguous() and not size % 8 and not address % 8
        if size < LARGE_BYTES or not plain or address in self._changed:
            return False
        key = address, data.shape, data.dtype
        sums = _checksums(data)
        if not self._sums.setdefault(key, sums).equal(sums):
            self._changed.add(address)
            return False
        self.found.append(key)
        return True

    def forget_others(self) -> None:
        self._sums = {key: self._sums[key] for key in self.found}


class _Slot:
    """A file in memory, with all its pages allocated, so that no write to it can fail."""

    def __init__(self, path: str, size: int) -> None:
        parts.remove(path)  # the watchdog may still be reading a smaller one
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, SHARED_FILE)
        try:
            os.posix_fallocate(descriptor, 0, size)
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            self.buffer = mmap.mmap(descriptor, size, flags)
        except OSError:
            parts.remove(path)
            raise
        finally:
            os.close(descriptor)
        self.path = path
        self.size = size
        self._views: dict[object, Any] = {}  # making one costs more than a small tensor's copy

    def fill(self, source: bytes | list[Entry]) -> None:
        if isinstance(source, bytes):
            self.buffer[: len(source)] = source
            return
        known = self._views
        self._views = {}
        for data, offset, size in source:
            key = offset, data.dtype, data.shape
            target = known.get(key)
            self._views[key] = target = view(self.buffer, *key) if target is None else target
            target.copy_(data)
            if padding := -size % ALIGNMENT:  # equal tensors must give equal sections
                self.buffer[offset + size : offset + size + padding] = bytes(padding)


def _pieces(data: Any) -> Iterator[Any]:
    """Splits a tensor without a copy, so that a piece of it can be moved to the host at a time."""
    size = data.numel() * data.element_size()
    if size <= parts.CHUNK_BYTES:
        yield data
    elif len(data) == 1:
        yield from _pieces(data[0])
    else:
        for piece in data.split(max(1, len(data) * parts.CHUNK_BYTES // size)):
            yield from _pieces(piece)


def _chunks(source: bytes | list[Entry]) -> Iterator[Any]:
    if isinstance(source, bytes):
        yield source
        return
    for data, _, size in source:
        for piece in _pieces(data) if size else ():
            host = piece.cpu().resolve_conj().resolve_neg().contiguous()
            length = host.numel() * host.element_size()
            yield memoryview((ctypes.c_char * length).from_address(host.data_ptr())).cast("B")
        yield bytes(-size % ALIGNMENT)


class Writer:
    """Writes the parts of one rank and one session. One thread uses it at a time.

    It has two slots for each section. One holds the last whole set, and the other is written.
    """

    def __init__(self, memory: str, disk: str, session: str, rank: int, neighbours: int) -> None:
        """`neighbours` counts the ranks on this node, which all need the same room."""
        self.memory = memory
        self.disk = disk
        self._rank = rank
        self._neighbours = neighbours
        self._session = session
        self._prefix = f"{session}.rank{rank}"
        self._slots: dict[str, _Slot] = {}  # by the name of the file
        self._turn = 0  # the slots that are free
        self._frozen = Frozen()
        self._unchanged: dict[str, tuple[object, str, dict[str, Any]]] = {}
        self._whole: tuple[str, Head] | None = None  # the head's path, and the head
        self._spare: tuple[str, Head] | None = None  # the other part, until it is written over
        self._limits: MemoryLimits | None = None
        self.in_memory = True  # where the last part went
        self.is_on_disk = False  # all parts go there

    def encoder(self) -> Encoder:
        self._frozen.found = []
        return Encoder(self._frozen.includes)

    def _fits(self, size: int) -> bool:
        needed = size * self._neighbours
        held = sum(slot.size for slot in self._slots.values()) * self._neighbours
        status = os.statvfs(self.memory)
        rooms = [status.f_bavail * status.f_frsize]
        if size >= SMALL_BYTES:
            self._limits = self._limits or MemoryLimits(os.getpid())
            rooms += [capacity.free for capacity in self._limits.read()]
        return needed <= MAX_SHARE * (min(rooms) + held)

    def reserve(self, sizes: dict[str, int]) -> None:
        """Chooses between memory and disk for the next part, and allocates what is missing."""
        try:
            parts.make_folder(self.memory, SHARED_FOLDER)
            needed = 2 * sum(sizes.values()) - sizes.get(FROZEN, 0)
            self.in_memory = not self.is_on_disk and self._fits(needed)
            for section, size in sizes.items():
                if self.in_memory and size and section != FROZEN:
                    for turn in (self._turn, 1 - self._turn)[: 1 if self._whole else 2]:
                        self._slot(f"{section}{turn}", size)
        except OSError:
            self.in_memory = False

    def _slot(self, name: str, size: int) -> _Slot:
        file = f"{self._prefix}.{name}"
        if file not in self._slots or self._slots[file].size < size:
            self._slots.pop(file, None)
            room = size + min(size // 4, 1 << 16)  # lists grow a little at a time
            self._slots[file] = _Slot(f"{self.memory}/{file}", room)
        return self._slots[file]

    def vacate(self, *, by_force: bool) -> bool:
        """Gives up the older part. Returns False if the watchdog is writing it to disk."""
        if self._spare and self._spare[0].startswith(self.memory):
            with contextlib.suppress(FileNotFoundError):
                descriptor = parts.open_plain(self._spare[0])
                try:
                    if not by_force:
                        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(self._spare[0])
                except BlockingIOError:
                    return False
                finally:
                    os.close(descriptor)
        self._spare = None
        return True

    def write(self, encoder: Encoder, documents: dict[str, bytes]) -> dict[str, Any]:
        """Copies the sections, and returns their entries for the head. Call `vacate` first."""
        sources: dict[str, Any] = {name: encoder.entries[name] for name in TENSOR_SECTIONS}
        sources.update(documents)
        sizes = {**encoder.sizes, **{name: len(data) for name, data in documents.items()}}
        versions = {FROZEN: self._frozen.found, "facts": documents["facts"]}
        self._frozen.forget_others()
        self.reserve({name: size for name, size in sizes.items() if name != "facts"})
        folder = self.memory if self.in_memory else self.disk
        parts.make_folder(folder)
        sections = {}
        for name in filter(sizes.get, sources):
            version, where, entry = self._unchanged.get(name, (None, "", {}))
            kept = where == folder and os.path.exists(f"{folder}/{entry['file']}")
            if not kept or version != versions[name]:
                suffix = f".{os.urandom(4).hex()}" if name in versions else self._turn
                entry = self._write_section(f"{name}{suffix}", sources[name], sizes[name])
            if name in versions:
                self._unchanged[name] = versions[name], folder, entry
            sections[name] = entry
        self._unchanged = {name: kept for name, kept in self._unchanged.items() if name in sections}
        return sections

    def _write_section(self, name: str, source: Any, size: int) -> dict[str, Any]:
        if not self.in_memory:
            return parts.store(self.disk, _chunks(source))
        slot = self._slot(name, size)
        slot.fill(source)
        return {"file": os.path.basename(slot.path), "size": size, "sha256": None}

    def commit(self, name: SetName, head: Head) -> None:
        folder, mode = (self.memory, SHARED_FILE) if self.in_memory else (self.disk, 0o600)
        path = f"{folder}/{name.head_file(self._rank)}"
        parts.write_file(path, parts.head_bytes(head), durable=not self.in_memory, mode=mode)
        self._spare = path, head

    def add_digests(self, head: Head) -> None:
        """Lets other nodes tell whether they have the same bytes. It releases the GIL."""
        for section in head["sections"].values():
            if not section["sha256"]:
                data = memoryview(self._slots[section["file"]].buffer)[: section["size"]]
                section["sha256"] = parts.digest_of([data])

    def read(self, section: dict[str, Any]) -> bytes:
        folder = self.memory if self.in_memory else self.disk
        return parts.read_file(f"{folder}/{section['file']}", section["size"])

    def note_whole(self) -> None:
        """Keeps the part that was just committed, and frees what is no longer needed."""
        is_first = self._whole is None
        self._whole, self._spare, self._turn = self._spare, self._whole, 1 - self._turn
        if not self.in_memory:
            self.vacate(by_force=True)
        heads = [each[1] for each in (self._whole, self._spare) if each]
        used = {section["file"] for head in heads for section in head["sections"].values()}
        for file in self._slots.keys() - used:
            if not self.in_memory or not file.endswith((".tree0", ".tree1", *_REUSED)):
                parts.remove(self._slots.pop(file).path)
        for file in parts.names_in(self.memory) if is_first else ():
            if self._session not in file and not file.startswith(parts.MARKERS):
                parts.remove(f"{self.memory}/{file}")  # an earlier attempt's

    def close(self) -> None:
        """Unmaps the slots. Their files stay, for the watchdog and the next attempt."""
        self._slots.clear()


_REUSED = tuple(f".{name}{turn}" for name in TENSOR_SECTIONS for turn in (0, 1))
