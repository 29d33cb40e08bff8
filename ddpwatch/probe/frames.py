"""Python stacks, as plain data."""

from __future__ import annotations

import collections
import dis
import gc
import itertools
import operator
import os
import re
import sys
import threading
import zlib
from types import FrameType, ModuleType
from typing import Any, Iterable, Iterator

from . import files
from .stacks import variables

MAX_FRAMES = 200
MAX_THREADS = 256
MAX_IDENTICAL_STACKS = 4
OURS = __file__.rpartition("/")[0]
_TRUTH_TEST = re.compile("IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT")
_NOT_A_POSITION = re.compile(r"attempt|restart|retr|pid|port|time|seed|fd|^_", re.I)


def text(value: str, limit: int = 300) -> str:
    return value[:limit].encode("utf-8", "backslashreplace").decode()


def current() -> dict[int, FrameType]:
    if sys.version_info[:2] == (3, 11) and gc.isenabled():
        # A collection inside this call can deadlock early 3.11 releases. With no bytecode
        # between the three calls, no other thread sees the collector switched off.
        calls = (gc.disable, sys._current_frames, gc.enable)
        return list(map(operator.methodcaller("__call__"), calls))[1]  # type: ignore[no-any-return]
    return sys._current_frames()


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def describe(places: Iterable[tuple[FrameType, int]], source: bool) -> list[dict[str, Any]]:
    kept = [(f.f_code, n or 0) for f, n in places if not f.f_code.co_filename.startswith(OURS)]
    if len(kept) > MAX_FRAMES:
        kept = kept[: MAX_FRAMES // 2] + kept[-MAX_FRAMES // 2 :]
    return [
        {
            "file": text(code.co_filename, 1000),
            "line": line,
            "function": text(code.co_name),
            "code": text(files.line(code.co_filename, line).strip()) or None if source else None,
        }
        for code, line in kept
    ]


def stack(frame: FrameType | None, source: bool) -> list[dict[str, Any]]:
    return describe(((f, f.f_lineno) for f in walk(frame)), source)


def fingerprint(frame: FrameType | None) -> int:
    return hash(tuple((id(f.f_code), f.f_lasti) for f in walk(frame)))


def expression(frame: FrameType) -> str | None:
    """Returns the source of the expression that the frame is evaluating.

    That tells `sleep(x.item())` from `x.item()`.
    """
    code = frame.f_code
    if not hasattr(code, "co_positions"):
        return None
    place = next(itertools.islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None), None)
    if place is None or None in place:
        return None
    first, last, start, end = (number or 0 for number in place)
    lines = [files.line(code.co_filename, n).encode() for n in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return text(b"".join(lines).decode(errors="replace"), 1000) or None


def _tests_truth(frame: FrameType) -> bool:
    """Says whether the frame asks if a value is true.

    For a tensor on a GPU, that waits for the GPU.
    """
    instruction = dis.opname[frame.f_code.co_code[max(frame.f_lasti, 0)]]
    return bool(_TRUTH_TEST.search(instruction))


def python_threads() -> dict[int, threading.Thread]:
    # threading.enumerate() takes a lock that the script's threads take too.
    active = dict(getattr(threading, "_active", {}))
    return {ident: t for ident, t in active.items() if type(t).__name__ != "_DummyThread"}


def distinct(frames: dict[int, FrameType], training: int) -> list[int]:
    """Thread ids, the training thread's first, with only a few of those that share a stack."""
    seen: collections.Counter[int] = collections.Counter()
    kept = []
    for ident in sorted(frames, key=lambda ident: ident != training):
        place = fingerprint(frames[ident])
        seen[place] += 1
        if seen[place] <= MAX_IDENTICAL_STACKS:
            kept.append(ident)
    return kept


def _timer_calls(thread: object) -> str | None:
    """Returns the file of the function that a threading.Timer will call; empty for a builtin."""
    if not isinstance(thread, threading.Timer):
        return None
    function = thread.function
    function = getattr(function, "func", function)  # a partial's
    return text(getattr(getattr(function, "__code__", None), "co_filename", ""), 1000)


def _native_id(known: threading.Thread) -> int | None:
    """After a fork, Python's record of the main thread may still have the parent's number."""
    return os.getpid() if known is threading.main_thread() else known.native_id


def thread(known: threading.Thread | None, frame: FrameType, training: bool) -> dict[str, Any]:
    return {
        "name": text(known.name) if known else "native thread",
        "tid": _native_id(known) if known else None,
        "training": training,
        "foreign": known is None,
        "joined_at_exit": known is not None and not known.daemon,
        "frames": stack(frame, source=True),
        "call": expression(frame),
        "tests_truth": _tests_truth(frame),
        "timer": _timer_calls(known),
    }


def position(frames: Iterable[FrameType]) -> str:
    """Returns a digest of the integers in scope, among them the script's own step counter.

    A resumed job counts optimizer steps from 0 again, so only this tells a failure at step 20
    from the last attempt's at step 10.
    """
    numbers = []
    for frame in frames:
        if not frame.f_code.co_filename.startswith(OURS):
            own = variables.of(frame)
            inner = [fields(value) for name, value in own.items() if not name.startswith("_")]
            numbers += [
                (name, value)
                for names in (own, *inner)
                for name, value in names.items()
                if type(name) is str and type(value) is int and abs(value) < 10**9
                if not _NOT_A_POSITION.search(name)
            ]
    return format(zlib.crc32(repr(sorted(numbers)).encode()), "08x")


def fields(value: object) -> dict[Any, Any]:
    """Returns an object's attributes, or a small dict's items, without running their code."""
    if issubclass(type(value), (type, ModuleType)):
        return {}
    try:
        found = value if type(value) is dict else object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return dict(found) if type(found) is dict and len(found) <= 200 else {}
