"""Remembers the threads that have died of an exception, and the queues and events they used."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
from types import FrameType
from typing import Any, Callable, Iterable, NamedTuple

from .. import frames
from ..stacks import exceptions, source, variables

_SYNCHRONISING = ("queue", "_queue", "threading", "_thread", "multiprocessing.queues")
DEPTH = 2  # how far attributes and items are followed
MAX_ITEMS = 64


class _ThreadDeath(NamedTuple):
    name: str
    failure: dict[str, Any]
    used: set[int]  # the ids of what it could have woken another thread with


_deaths: collections.deque[_ThreadDeath] = collections.deque(maxlen=8)
forget = _deaths.clear


def _parts(value: Any) -> Iterable[Any]:
    return value[:MAX_ITEMS] if type(value) in (list, tuple) else frames.fields(value).values()


def _used(stack: Iterable[FrameType]) -> set[int]:
    """Returns the queues, events and locks that these frames name, also as attributes or items."""
    values: list[Any] = []
    for frame in filter(source.is_own, stack):
        values += variables.of(frame).values()
        values += map(frame.f_globals.get, frame.f_code.co_names)
    level = values
    for _ in range(DEPTH):
        level = [inner for value in level for inner in _parts(value)]
        values = values + level
    return {id(v) for v in values if any(k.__module__ in _SYNCHRONISING for k in type(v).__mro__)}


def _report(invoke_hook: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    error = sys.exc_info()[1]
    if error is not None and not isinstance(error, SystemExit):
        with contextlib.suppress(Exception):
            used = _used(frame for frame, _ in exceptions.raised_in(error))
            _deaths.append(
                _ThreadDeath(frames.text(thread.name), exceptions.failure(error, True), used)
            )
    del error
    invoke_hook(thread)


def follow(thread: threading.Thread) -> None:
    """Hooks this one thread, since a script may replace threading.excepthook."""
    fields = vars(thread)
    if invoke_hook := fields.get("_invoke_excepthook"):
        fields["_invoke_excepthook"] = functools.partial(_report, invoke_hook)


def behind(awaited: int, others: Iterable[FrameType]) -> dict[str, Any] | None:
    """Returns the dead thread that used the object of that id.

    `others` are the live threads' frames.
    """
    death = next((death for death in list(_deaths) if awaited in death.used), None)
    if death is None:
        return None
    alone = not any(awaited in _used(frames.walk(frame)) for frame in others)
    return {"name": death.name, "failure": death.failure, "alone": alone}
