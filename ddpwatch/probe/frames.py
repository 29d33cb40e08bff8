"""Python stacks and exceptions, as plain data."""

from __future__ import annotations

import gc
import itertools
import linecache
import operator
import re
import sys
import threading
import zlib
from types import FrameType, ModuleType, TracebackType
from typing import Any, Iterable, Iterator

MAX_FRAMES = 200
_OURS = __file__.rpartition("/")[0]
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


def _describe(places: Iterable[tuple[FrameType, int]], source: bool) -> list[dict[str, Any]]:
    kept = [
        (f.f_code, line or 0) for f, line in places if not f.f_code.co_filename.startswith(_OURS)
    ]
    if len(kept) > MAX_FRAMES:
        kept = kept[: MAX_FRAMES // 2] + kept[-MAX_FRAMES // 2 :]
    return [
        {
            "file": text(code.co_filename, 1000),
            "line": line,
            "function": text(code.co_name),
            "code": text(linecache.getline(code.co_filename, line).strip()) or None
            if source
            else None,
        }
        for code, line in kept
    ]


def stack(frame: FrameType | None, source: bool) -> list[dict[str, Any]]:
    return _describe(((f, f.f_lineno) for f in walk(frame)), source)


def fingerprint(frame: FrameType | None) -> int:
    return hash(tuple((id(f.f_code), f.f_lasti) for f in walk(frame)))


def expression(frame: FrameType) -> str | None:
    """The source of what the frame is evaluating, which tells `sleep(x.item())` from `x.item()`."""
    code = frame.f_code
    if not hasattr(code, "co_positions"):
        return None
    place = next(itertools.islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None), None)
    if place is None or None in place:
        return None
    first, last, start, end = (number or 0 for number in place)
    lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return text(b"".join(lines).decode(errors="replace"), 1000) or None


def python_threads() -> dict[int, threading.Thread]:
    # threading.enumerate() takes a lock that the script's threads take too.
    active = dict(getattr(threading, "_active", {}))
    return {ident: t for ident, t in active.items() if type(t).__name__ != "_DummyThread"}


def threads(frames: dict[int, FrameType], training: int) -> list[dict[str, Any]]:
    known = python_threads()
    return [
        {
            "name": text(known[ident].name) if ident in known else "native thread",
            "tid": known[ident].native_id if ident in known else None,
            "training": ident == training,
            "foreign": ident not in known,
            "frames": stack(frame, source=True),
            "call": expression(frame),
        }
        for ident, frame in itertools.islice(frames.items(), 256)
    ]


def in_flight(ident: int) -> BaseException | None:
    """The exception that a thread is handling, in an `except`, a `finally` or an `__exit__`."""
    found: Any = sys._current_exceptions().get(ident) if sys.version_info >= (3, 10) else None
    error: BaseException | None = found[1] if isinstance(found, tuple) else found
    return error


def raised_in(error: BaseException) -> list[tuple[FrameType, int]]:
    places = []
    entry: TracebackType | None = error.__traceback__
    while entry is not None:
        places.append((entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    return places[::-1]


def failure(error: BaseException, fatal: bool) -> dict[str, Any]:
    try:
        message = str(error)
    except Exception:
        message = "(its __str__ failed)"
    if len(message) > 4000:  # a relayed traceback has its point at the end
        message = f"{message[:2000]} … {message[-2000:]}"
    return {
        "type": text(type(error).__name__),
        "message": text(message, 4100),
        "frames": _describe(raised_in(error), source=True),
        "fatal": fatal,
    }


def position(frames: Iterable[FrameType]) -> str:
    """A digest of the integers in scope, among them the script's own step counter.

    A resumed job counts optimizer steps from 0 again, so only this tells a failure at step 20
    from the last attempt's at step 10. Reading locals pins them: call it only when the end is near.
    """
    numbers = []
    for frame in frames:
        if not frame.f_code.co_filename.startswith(_OURS):
            scope = dict(frame.f_locals)
            inner = [_fields(value) for name, value in scope.items() if not name.startswith("_")]
            numbers += [
                (name, value)
                for fields in (scope, *inner)
                for name, value in fields.items()
                if type(name) is str and type(value) is int and abs(value) < 10**9
                if not _NOT_A_POSITION.search(name)
            ]
    return format(zlib.crc32(repr(sorted(numbers)).encode()), "08x")


def _fields(value: object) -> dict[Any, Any]:
    """A state object's attributes, or a small dict's items, without running any code of theirs."""
    if issubclass(type(value), (type, ModuleType)):
        return {}
    try:
        fields = value if type(value) is dict else object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return dict(fields) if type(fields) is dict and len(fields) <= 200 else {}
