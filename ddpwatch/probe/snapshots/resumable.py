"""The iterable that `ddpwatch.resumable` returns."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Iterator

from ..hooks import reads
from . import call_sites
from .nest import Nest
from .recovery import Recovery

_EXAMPLES = {
    "enumerate": "resumable(enumerate(loader))",
    "zip": "resumable(zip(first, second))",
    "islice": "resumable(islice(loader, count))",
}


class Resumable:
    """What `ddpwatch.resumable` returns. Nothing happens until it is iterated or measured."""

    def __init__(
        self, recovery: Recovery, iterable: Any, objects: dict[str, Any], caller: FrameType
    ) -> None:
        self._recovery = recovery
        self._iterable = iterable
        self._objects = objects
        self._site = call_sites.site(caller)
        self._nest: Nest | None = None  # one that `len` has started
        _refuse_counter(caller, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterable"), name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        length = len(self._iterable)
        nest = self._recovery.running_nest() or self._nest
        if nest is None and self._objects and self._recovery.may_start():
            nest = self._nest = self._recovery.start_nest(self._site, self._objects)
        done = nest.items_done(nest.key_of(self._site)) if nest else 0
        return 0 if done is None else max(0, length - done)

    def __iter__(self) -> Iterator[Any]:
        _refuse_counter(sys._getframe(1), self)
        return self._items()

    def _items(self) -> Iterator[Any]:
        recovery = self._recovery
        consumer = sys._getframe(1)
        is_for = call_sites.is_in_for(consumer)
        if consumer.f_back:  # a progress bar may stand between
            _refuse_counter(consumer.f_back, self)
        del consumer
        if nest := recovery.running_nest():
            items = nest.run(nest.key_of(self._site), self._iterable, self._objects)
            yield from items if is_for else self._iterable
            return
        if not recovery.may_start():
            yield from self._iterable
            return
        nest = self._nest or recovery.start_nest(self._site, self._objects)
        self._nest = None
        if not is_for:
            nest.schedule.refuse("resumable() must be iterated by a `for` loop, and not by next()")
        try:
            yield from nest.run([], self._iterable, self._objects)
            if nest.job:
                nest.job.mark_finished()
        finally:
            nest.close()
            reads.paused = False


def _refuse_counter(frame: FrameType, loop: Resumable) -> None:
    if counter := call_sites.counter_around(frame, loop):
        raise TypeError(
            f"ddpwatch.resumable: {counter}() around it would start from the beginning after a"
            f" restart, while the loop goes on. Put it inside, as in {_EXAMPLES[counter]}"
        )
