"""The entry to snapshots in one process: `resumable`, `resume`, and an unchanged script."""

from __future__ import annotations

import collections
import sys
from _thread import get_ident
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, Iterator

from .. import reads, torch_api
from . import call_sites, models, named, signals
from .host import Host
from .inferred import Inferred
from .nest import Nest
from .parts import RescueError
from .session import Session
from .training import Trainables

if TYPE_CHECKING:
    from ..probe import Probe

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
        self._recovery, self._iterable, self._objects = recovery, iterable, objects
        self._site = call_sites.site(caller)
        self._nest: Nest | None = None  # one that `len` has started
        _refuse_counter(caller, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterable"), name)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        length, nest = len(self._iterable), self._recovery.running_nest() or self._nest
        if nest is None and self._objects and self._recovery.may_start():
            nest = self._nest = self._recovery.start_nest(self._site, self._objects)
        done = nest.items_done(nest.key_of(self._site)) if nest else 0
        return 0 if done is None else max(0, length - done)

    def __iter__(self) -> Iterator[Any]:
        _refuse_counter(sys._getframe(1), self)
        return self._items()

    def _items(self) -> Iterator[Any]:
        recovery, consumer = self._recovery, sys._getframe(1)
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
        nest, self._nest = self._nest or recovery.start_nest(self._site, self._objects), None
        if not is_for:
            nest.session.refuse("resumable() must be iterated by a `for` loop, and not by next()")
        try:
            yield from nest.run([], self._iterable, self._objects)
            nest.session.mark(finished=True)
        finally:
            nest.session.close()
            reads.paused = False


def _refuse_counter(frame: FrameType, loop: Resumable) -> None:
    if counter := call_sites.counter_around(frame, loop):
        raise TypeError(
            f"ddpwatch.resumable: {counter}() around it would start from the beginning after a"
            f" restart, while the loop goes on. Put it inside, as in {_EXAMPLES[counter]}"
        )


class Recovery:
    """Its hooks run on the training thread and never raise. `poll` runs on the probe's thread."""

    def __init__(self, probe: Probe, folder: str) -> None:
        self.host = Host(probe, folder)
        self._current: Nest | Inferred | None = None
        self._calls: collections.Counter[object] = collections.Counter()
        self._is_named = False  # the script has called `resumable` or `resume`
        self._replaced = named.WeakList()  # the optimizers that another has followed
        self._stepped: set[int] = set()  # the optimizers, since the last update of a scaler
        self._signalled_at: float | None = None
        self._was_ending = False

    @property
    def _session(self) -> Session | None:
        return self._current.session if self._current else None

    def describe(self) -> dict[str, Any]:
        host, session = self.host, self._session
        name, step, progress = (session and session.whole) or (None, None, 0)
        return {
            "job": session and session.job,
            "active": bool(session and not session.refusal),
            "resumes": bool(session and session.resumes),
            "refusal": session and session.refusal,
            "whole": name and str(name),
            "step": step,
            "progress": progress,
            "kept": session and session.kept and str(session.kept),
            "holds": signals.held(),
            "busy": bool(session and session.writing),
            "answered": host.answered,
            "outcomes": list(host.outcomes),
        }

    # Starting

    def _call(self, site: str, variables: str) -> dict[str, Any]:
        call = {"site": site, "variables": variables}
        call.update(repeat=self._calls[site, variables], nth=self._calls[variables])  # type: ignore[call-overload]
        self._calls.update([(site, variables), variables])
        return call

    def _replace(self, new: Nest | Inferred) -> None:
        old, self._current = self._current, new
        if old:
            (old if isinstance(old, Inferred) else old.session).close()
            old.session.mark(finished=True, retired=True)
        self.host.hold_signals(new.session)

    def running_nest(self) -> Nest | None:
        nest = self._current
        is_running = isinstance(nest, Nest) and nest.levels and nest.thread == get_ident()
        return nest if is_running else None  # type: ignore[return-value]

    def may_start(self) -> bool:
        """A loop on another thread, or in a loader's worker, only yields its items."""
        nest, data = self._current, sys.modules.get("torch.utils.data")
        return not (isinstance(nest, Nest) and nest.levels) and not (
            data and data.get_worker_info()
        )

    def _first_named_call(self) -> None:
        if not self._is_named:
            self._is_named = True
            self._calls.clear()

    def start_nest(self, site: str, objects: dict[str, Any]) -> Nest:
        self._first_named_call()
        self._replace(nest := Nest(self.host))
        self._starting(nest.session, nest.start, self._call(site, _variables()), objects)
        reads.paused = True
        return nest

    def resume(self, step: int, objects: dict[str, Any], caller: FrameType) -> int:
        if self.running_nest():
            raise TypeError(
                "ddpwatch.resume can't be called inside a resumable loop; use one of them"
            )
        is_first = not self._is_named
        self._first_named_call()
        trainables = Trainables(objects.values())
        if not trainables.optimizers and "optimizer" not in objects:
            found = models.optimizers_of(trainables.modules)
            objects = {**objects, "optimizer": found[0]} if len(found) == 1 else objects
        call = self._call(call_sites.site(caller), _variables())
        self._replace(
            new := Inferred(self.host, objects, call_sites.counted_loop(caller), resumes=True)
        )
        reads.paused = True
        return int(self._starting(new.session, lambda: new.resume(call, step, is_first=is_first)))

    def _starting(self, session: Session, start: Any, *arguments: Any) -> Any:
        try:
            return start(*arguments)
        except RescueError as error:
            session.refusal = str(error)
            self.host.note("failed", self.host.places.disk, None, str(error))
            self.host.release_signals(session)
            raise

    def _adopt(self, optimizer: Any) -> None:
        """Follows the optimizer of an unchanged script, and the model that it trains."""
        current, host = self._current, self.host
        if isinstance(current, Inferred) and (current.owns(optimizer) or current.session.refusal):
            return
        if isinstance(current, Inferred) and id(optimizer) in self._replaced:
            current.session.refuse(
                "several optimizers take steps; name them in ddpwatch.resumable()"
            )
            return
        self._replaced.setdefault(optimizer, None)
        try:
            objects = {"model": models.model_of(optimizer), "optimizer": optimizer}
        except RescueError as error:
            self._replace(refused := Inferred(host, {}, None, resumes=False))
            refused.session.refuse(str(error))
            return
        if host.settings.get("given") or host.settings.get("file"):
            reason = (
                "--resume-from has no effect, since the script does not call ddpwatch.resumable()"
            )
            host.note("failed", host.places.disk, None, reason)
        self._replace(new := Inferred(host, objects, None, resumes=False))
        reads.paused = True
        new.adopt(self._call("", call_sites.digest([])), max(1, torch_api.steps_of(optimizer)) - 1)

    # Hooks

    def after_step(self, optimizer: Any) -> None:
        if torch_api.is_inner_step(sys._getframe()):
            return
        self._stepped.add(id(optimizer))
        try:
            if not self._is_named and self.host.settings.get("unchanged"):
                self._adopt(optimizer)
            if self._current and not self._current.session.refusal:
                self._current.note_update(optimizer, skipped=False)
        except Exception as error:
            self._give_up(error)

    def before_scaler_update(self, scaler: Any) -> None:
        """A step that the scaler has skipped counts too, since the script counts it."""
        stepped, self._stepped = self._stepped, set()
        if (current := self._current) is None or current.session.refusal:
            return
        try:
            current.note_scaler(scaler)
            for optimizer in current.optimizers():
                ids = set(map(id, models.wrapped_optimizers(optimizer)))
                if ids & scaler._per_optimizer_states.keys() and not ids & stepped:
                    current.note_update(optimizer, skipped=True)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if session := self._session:
            session.refuse(f"an error of ddpwatch's own: {error!r}")

    def poll(self, settings: dict[str, Any]) -> None:
        host, session = self.host, self._session
        host.asked, host.keep = settings.get("ask", 0), settings.get("keep", 0)
        if session is None or session.refusal:
            host.answered = host.asked
            return
        if isinstance(self._current, Inferred) and host.has_compiled_steps:
            session.refuse("the optimizer's step is compiled; use ddpwatch.resumable()")
        is_ending = bool(settings.get("ending"))
        if is_ending:  # the job is hung or has crashed, so no boundary will come
            signals.deliver()
        elif self._was_ending:  # the verdict was withdrawn
            signals.hold()
        elif signals.arrived():
            self._signalled_at = self._signalled_at or monotonic()
            if not session.may_hold_signal(self._signalled_at):
                signals.deliver()
        self._was_ending = is_ending

    def at_exit(self, settings: dict[str, Any], *, failed: bool, exited_in_loop: bool) -> None:
        current = self._current
        if isinstance(current, Inferred):
            is_stopped = failed or bool(signals.arrived())
            warned = bool(settings.get("warned"))
            if not is_stopped and current.has_finished(
                exited_in_loop=exited_in_loop, warned=warned
            ):
                current.session.mark(finished=True)
            current.close()
        elif current:
            current.session.close()

    def disown(self) -> None:
        """In a forked child, such as a loader's worker, which has a copy of all this."""
        if session := self._session:
            session.abandon()
        self._current = None
        signals.release()
        if getattr(sys.gettrace(), "__self__", None).__class__ is Inferred:
            sys.settrace(None)


def _variables() -> str:
    return call_sites.loop_variables(sys._getframe())
