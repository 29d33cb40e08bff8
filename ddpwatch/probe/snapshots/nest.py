"""An outermost `resumable` loop with those inside it: their boundaries, and the way back to one.

To go on, each loop skips the items that are done. The code between the top of an outer loop and
the inner loop runs again, with the generators and plain values as they were at that top. All
state is restored once more where the innermost loop goes on.
"""

from __future__ import annotations

import collections
from _thread import get_ident
from time import monotonic
from typing import Any, Generator, Iterator

from .. import frames, interruptions
from . import named, positions
from .host import Host
from .job import JobFolder
from .session import Declined, Session
from .state import aliases, objects
from .state.encoding import Encoder
from .state.models import is_module, is_optimizer, wrapped_optimizers
from .state.objects import Restorer
from .state.training import Gradients, Trainables
from .storage.parts import RescueError

_END = object()


class LoopLevel:
    """One loop that is running."""

    def __init__(self, key: list[Any], iterable: Any, named_objects: dict[str, Any]) -> None:
        self.key = key
        self.iterable = iterable
        self.objects = named_objects
        trainables = Trainables(named_objects.values())
        self.layout = trainables.layout()
        self.has_optimizer = bool(trainables.optimizers)
        self.first_tensors = aliases.FirstTensors(named_objects)
        self.index = self.first_index = 0  # of the item that is being worked on, or is next
        self.began = monotonic()
        self.sample: object = None  # of its first item
        # Small copies of the state: before iter(), at the top of this item, and after the last
        # inner loop that is `done`. Without a `top`, the inner loops take no snapshots.
        self.start: Any = None
        self.top: Any = None
        self.after: Any = None
        self.done: list[Any] = []  # the keys of the inner loops that a replay skips
        self.has_boundaries = self.has_inner_boundaries = False
        self.begin_item()

    def begin_item(self) -> None:
        self.calls: collections.Counter[str] = collections.Counter()
        self.done = []
        self.after = None
        self.trained = 0  # the inner loops of this item that had boundaries
        self.inner_named = False  # an inner loop named objects, which are out of reach after it


class Nest:
    """Lives on the thread of its loops, from the first use of the outermost one to its end."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.thread = get_ident()
        self.session = Session(host, self._capture, resumes=True)
        self.schedule = self.session.schedule
        self.levels: list[LoopLevel] = []
        self._around = named.Surroundings()
        self._gradients = Gradients()
        self._optimizers = named.WeakList()
        self._scalers = named.WeakList()
        self._restorer = Restorer()
        self._saved: dict[str, Any] | None = None  # until the innermost loop has gone on
        self._source = ""
        self._is_given = self._is_resized = False
        self._updated = self._has_updated = False
        self._counted = 0  # the id of the optimizer whose updates are the steps
        self._steps = self._items = 0

    resumes = True

    @property
    def job(self) -> JobFolder | None:
        return self.session.job

    def close(self) -> None:
        self.session.close()

    def start(self, call: dict[str, Any], named_objects: dict[str, Any]) -> None:
        host = self._host
        refusal = named.refusal_of(host, named_objects)
        identity = named.identify(host, call, named_objects)
        is_small = bool(named_objects) and named.is_small(named_objects)
        found = self.session.start(identity, refusal, 0, is_small=is_small)
        if found and found.part:
            self._saved = found.part.state()
            self._source = found.part.path
            self._is_given = found.given
            self._is_resized = bool(found.part.others)
            self._steps = self._items = found.part.head["step"]
        is_file = found and not found.part and not call["nth"] and host.settings.get("file")
        if is_file or (self._saved and "levels" not in self._saved):
            raise RescueError(
                "the rescue in --resume-from has no position in the data, since it was not made by"
                " ddpwatch.resumable(). Load it with ddpwatch.resume(), or with torch.load"
            )

    def note_update(self, optimizer: Any, *, skipped: bool) -> None:
        if get_ident() != self.thread:
            self.schedule.refuse("the optimizer steps on another thread than the resumable loop's")
        self._updated = self._has_updated = True
        optimizer = wrapped_optimizers(optimizer)[-1] if skipped else optimizer
        indices = [level.index for level in self.levels]
        self._optimizers.setdefault(optimizer, [indices, indices])[1] = indices
        if not skipped:
            self._gradients.note_update(optimizer)
        if self._counted not in self._optimizers:
            self._counted = id(optimizer)
        self._steps += self._counted == id(optimizer)

    def optimizers(self) -> list[Any]:
        things = (thing for level in self.levels for thing in level.objects.values())
        return list(filter(is_optimizer, things))

    def note_scaler(self, scaler: Any) -> None:
        self._scalers.setdefault(scaler, None)
        self._updated = self._has_updated = True

    # Running a loop

    def key_of(self, site: str) -> list[Any]:
        """Names the next loop that starts from this line, within the current item."""
        return [site, self.levels[-1].calls[site]] if self.levels else []

    def _record_for(self, key: list[Any]) -> dict[str, Any] | None:
        """Returns the saved level if this is the loop that is to go on."""
        depth = len(self.levels)
        records = self._saved["levels"] if self._saved else []
        if depth >= len(records):
            return None
        if self._is_given and depth:  # lines may have been edited, so loops are counted instead
            is_it = sum(self.levels[-1].calls.values()) == records[depth - 1]["calls"] - 1
            return records[depth] if is_it else None
        return records[depth] if records[depth]["key"] == key else None

    def _is_done(self, key: list[Any]) -> bool:
        depth = len(self.levels)
        records = self._saved["levels"] if self._saved else []
        return 0 < depth < len(records) and key in records[depth - 1]["done"]

    def items_done(self, key: list[Any]) -> int | None:
        """Returns None if the whole loop is done."""
        record = self._record_for(key)
        return None if self._is_done(key) else record["index"] if record else 0

    def run(
        self, key: list[Any], iterable: Any, named_objects: dict[str, Any]
    ) -> Generator[Any, None, None]:
        parent = self.levels[-1] if self.levels else None
        is_done = self._is_done(key)
        record = self._record_for(key)
        if parent:
            parent.calls[key[0]] += 1
            if is_done:
                self._skip_done(parent, key)
                return
            if self._saved and record is None:  # it is a part of the code that runs again
                yield from iterable
                return
            if reason := named_objects and named.refusal_of(self._host, named_objects):
                self.schedule.refuse(reason)
        level = LoopLevel(key, iterable, named_objects)
        self.levels.append(level)
        try:
            yield from self._items_of(level, record)
        finally:
            if level in self.levels:
                del self.levels[self.levels.index(level) :]
                if parent and not self._saved:  # it may have been left by `break`
                    self._note_end(parent, level)

    def _items_of(self, level: LoopLevel, record: dict[str, Any] | None) -> Iterator[Any]:
        session = self.session
        is_tracked = all(each.top for each in self.levels[:-1]) and not self.schedule.refusal
        if record:
            iterator = self._go_on(level, record)
        else:
            level.start = self._small_state(level.iterable) if is_tracked else None
            iterator = iter(level.iterable)
        while True:
            position = self._position() if self._is_boundary(level) and is_tracked else None
            is_due = position is not None and self.schedule.is_due(position, self._ahead)
            if is_due:
                session.take(position, self._steps if self._has_updated else self._items)
            # A snapshot counts only if an item follows, since later code may need its variables.
            if (item := next(iterator, _END)) is _END:
                if self._saved:
                    raise RescueError(f"the loop has fewer items than it had in {self._source}")
                return
            if is_due:
                session.commit()
            if position is not None:
                self.schedule.passed(position)
                level.has_boundaries = True
            self._begin_item(level, item, is_tracked)
            yield item
            del item
            if level not in self.levels:  # its outer loop has gone on
                yield from iterator
                return
            while self.levels[-1] is not level:  # the script has left these, but still holds them
                self._note_end(self.levels[-2], self.levels[-1])
                self.levels.pop()
            if self._saved:
                raise RescueError(
                    f"the rescue {self._source} was taken in an inner loop, which the script has"
                    " not come to this time. It is kept; move it away to go on without it"
                )
            level.index += 1
            self._items += not level.calls

    def _begin_item(self, level: LoopLevel, item: Any, is_tracked: bool) -> None:
        level.begin_item()
        self._updated = False
        if is_tracked and not level.index and level.sample is None:
            level.sample = positions.sample(item)
        if self._saved:
            top = self._saved["levels"][len(self.levels) - 1]["top"]
            self._restore_small(top)
        wanted = level.index == level.first_index or level.has_inner_boundaries
        level.top = self._small_state() if wanted and is_tracked else None

    def _note_end(self, parent: LoopLevel, level: LoopLevel) -> None:
        has_named = bool(level.objects) or level.inner_named
        parent.inner_named = parent.inner_named or has_named
        if not level.has_boundaries and not level.has_inner_boundaries:
            return
        parent.trained += 1
        if not has_named:
            parent.done.append(level.key)
            parent.after = self._small_state()

    # Boundaries

    def _is_boundary(self, level: LoopLevel) -> bool:
        """A boundary follows an update, unless nothing is trained by an optimizer that we see."""
        if self._saved or level.inner_named or self._host.captures_graph:
            return False
        if not self._updated:
            is_seen = any(each.has_optimizer for each in self.levels)
            if self._has_updated or (is_seen and not self._host.has_unseen_updates):
                return False
            if level.index == level.first_index:
                return False
        for outer in self.levels[:-1]:
            outer.has_inner_boundaries = True
        return True

    def _position(self) -> list[int]:
        """It grows with time, and is the same on all ranks at the same boundary."""
        return [number for level in self.levels for number in (level.index, level.trained)][:-1]

    def _ahead(self, seconds: float) -> list[int]:
        """Counts in the outermost loop whose items take less than that."""
        now = monotonic()
        for depth, level in enumerate(self.levels):
            item_s = (now - level.began) / max(1e-9, level.index - level.first_index)
            if item_s < seconds or level is self.levels[-1]:
                return [*self._position()[: 2 * depth], level.index + 1 + int(seconds / item_s)]
        return []

    def _trainables(self) -> Trainables:
        return Trainables(thing for level in self.levels for thing in level.objects.values())

    def _replaced(self) -> list[str]:
        return [path for each in self.levels for path in each.first_tensors.replaced(each.objects)]

    def _small_state(self, iterable: object = None) -> dict[str, Any] | None:
        try:
            copies = [objects.light_copies(level.objects) for level in self.levels]
            return {
                "objects": copies,
                "replaced": self._replaced(),
                "around": self._around.state(iterable),
            }
        except Exception as error:
            interruptions.pass_on(error)
            self.schedule.refuse(f"the state can't be read: {error!r}")
            return None

    def _capture(self, encoder: Encoder) -> bytes:
        trainables = self._trainables()
        tree = encoder.document(self._state(trainables))
        self._check(encoder, trainables)
        return tree

    def _state(self, trainables: Trainables) -> dict[str, Any]:
        innermost = self.levels[-1]
        iterable = innermost.iterable
        is_stateful = hasattr(iterable, "load_state_dict") and not is_module(iterable)
        records = [
            {
                **{name: getattr(level, name) for name in ("key", "index", "sample", "start")},
                "calls": sum(level.calls.values()),
                "trained": level.trained,
                **{
                    name: None if level is innermost else getattr(level, name)
                    for name in ("top", "done", "after")
                },
            }
            for level in self.levels
        ]
        return {
            "objects": [
                {name: objects.state_of(thing) for name, thing in level.objects.items()}
                for level in self.levels
            ],
            "replaced": self._replaced(),
            "levels": records,
            "iterable": objects.state_of(iterable) if is_stateful else None,
            "around": self._around.state(iterable),
            "training": trainables.state(self._gradients),
        }

    def _check(self, encoder: Encoder, trainables: Trainables) -> None:
        """Raises unless the snapshot holds everything that is known to change in the loop."""
        depth = len(self.levels)
        spans = {
            id(optimizer): first[:depth] != last[:depth]
            for optimizer, (first, last) in self._optimizers.items()
        }
        stepping = sorted(
            (each for each, _ in self._optimizers.items()), key=lambda o: -spans[id(o)]
        )
        missing = named.unnamed(stepping, trainables, encoder)
        if lasting := [each for each in missing if spans[id(each)]]:
            raise _not_named(f"an optimizer ({type(lasting[0]).__name__}) takes steps")
        level = self.levels[-1]
        if missing and level.index - level.first_index < 2:
            raise Declined  # it is not yet known whether each item makes an optimizer of its own
        if encoder.keys["param_groups"] and not (self._updated or self._host.has_unseen_updates):
            raise Declined
        if not encoder.keys["last_epoch"] and any(map(_has_schedule, trainables.optimizers)):
            raise _not_named("the optimizer has a learning-rate schedule")
        if not encoder.keys["_growth_tracker"] and self._scalers.items() and not missing:
            raise _not_named("a GradScaler is in use")
        naming = [each for each in self.levels if each.objects]
        for each in naming:
            own = trainables if len(naming) == 1 else Trainables(each.objects.values())
            if not _is_same_layout(each.layout, own.layout()):
                raise RescueError(
                    "the parameters or the optimizer's groups have changed since the loop began, so"
                    " a restart could not load them; begin a new resumable loop after such a change"
                )
        named.check_finite(trainables)

    # Going on

    def _restore_small(self, small: dict[str, Any] | None, iterable: object = None) -> None:
        if small:
            self._restore_objects(small)
            if not self._is_resized:
                self._around.restore(small["around"], self._restorer, iterable)

    def _restore_objects(self, state: dict[str, Any], but: tuple[Any, ...] = ()) -> None:
        """`but` has the iterables that are in use, and have their place already."""
        for level, saved in zip(self.levels, state["objects"]):
            chosen = {n: o for n, o in level.objects.items() if not self._is_left_alone(o, but)}
            self._restorer.restore_all(chosen, saved, state.get("replaced", ()))

    def _is_left_alone(self, thing: Any, in_use: tuple[Any, ...]) -> bool:
        if not objects.belongs_to_rank(thing):
            return False
        iterator = frames.fields(thing).get("_iterator")
        return self._is_resized or any(each is thing or each is iterator for each in in_use)

    def _skip_done(self, parent: LoopLevel, key: list[Any]) -> None:
        assert self._saved
        record = self._saved["levels"][len(self.levels) - 1]
        parent.done.append(key)
        if key == record["done"][-1]:
            self._restore_small(record["after"])
            parent.after = self._small_state()

    def _go_on(self, level: LoopLevel, record: dict[str, Any]) -> Iterator[Any]:
        saved = self._saved
        depth = len(self.levels)
        assert saved
        is_innermost = depth == len(saved["levels"])
        if depth > 1:
            self.levels[-2].trained = saved["levels"][depth - 2]["trained"]
        if not is_innermost:
            loaders = tuple(filter(objects.is_loader, level.objects.values()))
            own: list[dict[str, Any]] = [{}] * (depth - 1) + [saved["objects"][depth - 1]]
            self._restore_objects({**saved, "objects": own}, but=loaders)
        self._restore_small(record["start"], level.iterable)
        level.start = self._small_state(level.iterable)
        level.index = level.first_index = record["index"]
        level.sample = self._restorer.owned(record["sample"])
        iterator: Iterator[Any]
        if is_innermost and saved["iterable"] is not None and not self._is_resized:
            level.iterable.load_state_dict(self._restorer.owned(saved["iterable"]))
            iterator = iter(level.iterable)
        else:
            iterator = self._replay(level)
        if is_innermost:
            self._arrive(level, iterator, saved)
        level.began = monotonic()
        return iterator

    def _replay(self, level: LoopLevel) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(level.iterable)
        if not level.index:
            return iterator
        is_same = positions.sample(next(iterator, None)) == level.sample
        if not is_same and not self._is_resized:
            self._host.note("inexact", self._source, self._steps, _OTHER_DATA)
        return positions.skip(iterator, level.index - 1, self._host.heartbeat)

    def _arrive(self, level: LoopLevel, iterator: Iterator[Any], saved: dict[str, Any]) -> None:
        self._restore_objects(saved, but=(level.iterable, positions.source_of(iterator)))
        self._trainables().restore(saved["training"], self._restorer, modes=not self._is_given)
        if not self._is_resized:
            self._around.restore(saved["around"], self._restorer, level.iterable)
        for outer in self.levels[:-1]:
            outer.has_inner_boundaries = True
        given = {name for each in self.levels for name in each.objects}
        named.note_loaded(self._host, self._source, self._steps, given - named.merged(saved).keys())
        self._saved = None
        self._restorer = Restorer()
        self._updated = False
        level.has_boundaries = True


_OTHER_DATA = (
    "the loop's first item is not the one that it was before, so its data does not repeat, and"
    " some samples may be missed or seen twice. Seed the shuffle, or name its generator"
)


def _not_named(what: str) -> RescueError:
    return RescueError(
        f"{what}, but it was not given to ddpwatch.resumable(), so a restart would lose its state;"
        " name it there"
    )


def _has_schedule(optimizer: Any) -> bool:
    return hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")


def _is_same_layout(then: list[Any], now: list[Any]) -> bool:
    """A lazy parameter has no shape at first."""
    shapes = (one is None or one == other for one, other in zip(then[0], now[0]))
    return len(then[0]) == len(now[0]) and all(shapes) and then[1] == now[1]
