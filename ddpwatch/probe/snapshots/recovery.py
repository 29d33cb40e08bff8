"""The entry to snapshots: for `resumable`, `resume`, a trainer, or an unchanged script."""

from __future__ import annotations

import collections
import contextlib
import sys
from _thread import get_ident
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Iterator, TypeVar

from .. import interruptions, torch_api
from ..hooks import reads
from ..protocol import RescueRequest
from . import call_sites, named, signals
from .host import Host
from .inferred import Inferred
from .nest import Nest
from .state import models
from .state.training import Trainables
from .storage.parts import RescueError

if TYPE_CHECKING:
    from ..trainers.ledger import Ledger

T = TypeVar("T")


class Recovery:
    """Its hooks run on the training thread and never raise. `poll` runs on the probe's thread."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._current: Nest | Inferred | Ledger | None = None
        self._calls: collections.Counter[object] = collections.Counter()
        self._is_named = False  # the script has called `resumable` or `resume`, or has a trainer
        self._trainers = 0  # how many are running, with an adapter or without
        self._replaced = named.WeakList()  # the optimizers that another has followed
        self._stepped: set[int] = set()  # the optimizers, since the last update of a scaler
        self._signalled_at: float | None = None
        self._was_ending = False

    def describe(self) -> dict[str, Any]:
        host = self.host
        current = self._current
        report = {
            "answered": host.answered,
            "outcomes": list(host.outcomes),
        }
        if current is None:
            return report
        job = current.job
        schedule = current.schedule
        return {
            **report,
            **(job.describe() if job else {"whole": None, "step": None}),
            "active": not schedule.refusal and getattr(current, "takes_snapshots", True),
            "resumes": current.resumes,
            "refusal": schedule.refusal,
            "busy": schedule.busy,
        }

    # Starting

    def next_call(self, site: str | None = None) -> dict[str, Any]:
        """Names the call that is beginning, by default after the script's lines on the stack."""
        if not self._is_named:
            self._is_named = True
            self._calls.clear()
        frame = sys._getframe()
        return self._counted(site or call_sites.site(None), call_sites.loop_variables(frame))

    def _counted(self, site: str, variables: str) -> dict[str, Any]:
        repeat = self._calls[site, variables]
        nth = self._calls[variables]
        self._calls.update([(site, variables), variables])
        return {"site": site, "variables": variables, "repeat": repeat, "nth": nth}

    def _replace(self, new: Nest | Inferred | Ledger) -> None:
        old = self._current
        self._current = new
        if old:
            old.close()
            if old.job:
                old.job.mark_finished()
                old.job.mark_retired()

    def running_nest(self) -> Nest | None:
        nest = self._current
        return (
            nest if isinstance(nest, Nest) and nest.levels and nest.thread == get_ident() else None
        )

    def may_start(self) -> bool:
        """Under a trainer, on another thread or in a loader's worker, a loop only yields items."""
        nest = self._current
        data = sys.modules.get("torch.utils.data")
        is_taken = self._trainers or (isinstance(nest, Nest) and nest.levels)
        return not is_taken and not (data and data.get_worker_info())

    def start_nest(self, site: str, objects: dict[str, Any]) -> Nest:
        call = self.next_call(site)
        nest = Nest(self.host)
        self._start(nest, lambda: nest.start(call, objects))
        return nest

    def resume(self, step: int, objects: dict[str, Any], caller: FrameType) -> int:
        if self._trainers:
            return self._resume_in_callback(step)
        if self.running_nest():
            raise TypeError("ddpwatch.resume can't be called inside a resumable loop; use only one")
        is_first = not self._is_named
        trainables = Trainables(objects.values())
        if not trainables.optimizers and "optimizer" not in objects:
            found = models.optimizers_of(trainables.modules)
            objects = {**objects, "optimizer": found[0]} if len(found) == 1 else objects
        call = self.next_call(call_sites.site(caller))
        new = Inferred(self.host, objects, call_sites.counted_loop(caller), resumes=True)
        return self._start(new, lambda: new.resume(call, step, is_first=is_first))

    def _start(self, new: Nest | Inferred, start: Callable[[], T]) -> T:
        self._replace(new)
        self.host.hold_signals(new.schedule)
        reads.paused = True
        try:
            return start()
        except RescueError as error:
            new.schedule.refuse(str(error))
            raise

    def _adopt(self, optimizer: Any) -> None:
        """Follows the optimizer of an unchanged script, and the model that it trains."""
        current = self._current
        host = self.host
        if isinstance(current, Inferred):
            if current.owns(optimizer) or current.schedule.refusal:
                return
            if id(optimizer) in self._replaced:
                current.schedule.refuse("several optimizers take steps; use ddpwatch.resumable()")
                return
        self._replaced.setdefault(optimizer, None)
        try:
            objects = {"model": models.model_of(optimizer), "optimizer": optimizer}
        except RescueError as error:
            self._replace(refused := Inferred(host, {}, None, resumes=False))
            refused.schedule.refuse(str(error))
            return
        if host.settings.get("given") or host.settings.get("file"):
            reason = "--resume-from has no effect, since the script has no ddpwatch.resumable()"
            host.note("failed", host.places.disk, None, reason)
        new = Inferred(host, objects, None, resumes=False)
        call = self._counted("", call_sites.digest([]))
        self._start(new, lambda: new.adopt(call, max(1, torch_api.steps_of(optimizer)) - 1))

    # Trainers

    @contextlib.contextmanager
    def under_trainer(self, ledger: Ledger | None) -> Iterator[None]:
        """A resumable loop around a trainer, as over folds, goes on afterwards."""
        outer = self.running_nest() if ledger else None
        if outer:
            self._current = None
        if ledger:
            self._replace(ledger)
        self._trainers += 1
        try:
            yield
        finally:
            self._trainers -= 1
            if ledger:
                ledger.close()
            if outer:
                self._replace(outer)
                self.host.hold_signals(outer.schedule)

    def _resume_in_callback(self, step: int) -> int:
        """The trainer has resumed by itself. Only it can put its data and its counters back."""
        current = self._current
        if current is None or isinstance(current, (Nest, Inferred)) or current.schedule.refusal:
            if self.host.settings.get("restarts") or self.host.settings.get("unchanged"):
                reason = "ddpwatch.resume() does nothing under a trainer that has no adapter"
                self.host.note("failed", self.host.places.disk, None, reason)
        elif not current.takes_snapshots:
            current.takes_snapshots = True
            self.host.hold_signals(current.schedule)
        return step

    # Hooks

    def _follower(self) -> Nest | Inferred | None:
        current = self._current
        return (
            current
            if isinstance(current, (Nest, Inferred)) and not current.schedule.refusal
            else None
        )

    def after_step(self, optimizer: Any) -> None:
        is_unchanged = not self._is_named and self.host.settings.get("unchanged")
        if not (is_unchanged or self._follower()) or torch_api.is_inner_step(sys._getframe()):
            return
        self._stepped.add(id(optimizer))
        try:
            if is_unchanged:
                self._adopt(optimizer)
            if follower := self._follower():
                follower.note_update(optimizer, skipped=False)
        except Exception as error:
            self._give_up(error)

    def before_scaler_update(self, scaler: Any) -> None:
        """A step that the scaler has skipped counts too, since the script counts it."""
        stepped = self._stepped
        self._stepped = set()
        if (follower := self._follower()) is None:
            return
        try:
            follower.note_scaler(scaler)
            for optimizer in follower.optimizers():
                ids = set(map(id, models.wrapped_optimizers(optimizer)))
                if ids & scaler._per_optimizer_states.keys() and not ids & stepped:
                    follower.note_update(optimizer, skipped=True)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        interruptions.pass_on(error)
        if self._current:
            self._current.schedule.refuse(f"an error of ddpwatch's own: {error!r}")

    def poll(self, settings: RescueRequest) -> None:
        host = self.host
        current = self._current
        host.asked = settings.get("ask", 0)
        host.keep = settings.get("keep", 0)
        if current is None or current.schedule.refusal:
            host.answered = host.asked
            return
        if isinstance(current, Inferred) and host.has_compiled_steps:
            current.schedule.refuse("the optimizer's step is compiled; use ddpwatch.resumable()")
        is_ending = bool(settings.get("ending"))
        if is_ending:  # the job is hung or has crashed, so no boundary will come
            signals.deliver()
        elif self._was_ending:  # the verdict was withdrawn
            signals.hold()
        elif signals.arrived():
            self._signalled_at = self._signalled_at or monotonic()
            if not current.schedule.may_hold_signal(self._signalled_at):
                signals.deliver()
        self._was_ending = is_ending

    def at_exit(self, *, failed: bool, exited_in_loop: bool) -> None:
        current = self._current
        if isinstance(current, Inferred) and current.job and not (failed or signals.arrived()):
            warned = self.host.is_warned()
            if current.has_finished(exited_in_loop=exited_in_loop, warned=warned):
                current.job.mark_finished()
        if current:
            current.close()

    def disown(self) -> None:
        """Call it in a forked child, such as a loader's worker, which has a copy of all this."""
        if self._current:
            self._current.schedule.abandon()
        self._current = None
        signals.release()
        if isinstance(getattr(sys.gettrace(), "__self__", None), Inferred):
            sys.settrace(None)
