"""Decides when this rank saves: when the watchdog asks, on SIGTERM, and when its script fails."""

from __future__ import annotations

import contextlib
import sys
from _thread import get_ident, start_new_thread
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

from .. import exceptions, frames, torch_api
from . import models, rescue_file, restore, sigterm
from .bucket_order import BucketOrder
from .models import RescueError, torch
from .rescue_file import RescueFile
from .saver import SAVE_TIMEOUT_S, RankSaver, Save
from .state import TrainingState

if TYPE_CHECKING:
    from ..probe import Probe

BOUNDARY_WAIT_S = 1.0  # for a rank between two steps to begin the next
_HOOK_KEY = "ddpwatch"


class Rescuer:
    """Its hooks run on the training thread and never raise; `poll` runs on the probe's thread.

    Training waits for a save only at the next update of the weights, and for a bounded time.
    """

    def __init__(self, probe: Probe, settings: dict[str, Any], default_folder: str) -> None:
        self._probe, self._settings = probe, settings
        self._folder = settings.get("dir") or default_folder
        self._saver = RankSaver(probe.report_now, probe.unsound)
        self._state: TrainingState | None = None
        self._file = RescueFile(self._folder, "")
        self._buckets: BucketOrder | None = None
        self._terminating = False
        self._named = self._compiles = self._was_ending = False
        self._refusal: str | None = None
        self._replaced: set[int] = set()  # optimizers that another has followed
        self._thread, self._rank, self._world, self._depth = get_ident(), 0, 1, 0
        self._steps = max(0, probe.steps - 1)  # of any optimizer; it is made during a step's hook
        self._hold_limit_s = SAVE_TIMEOUT_S
        self._request: tuple[int, float, float] | None = None  # its number, `fresh_s`, and when
        self._taken = self._saver.answered = settings.get("ask", 0)
        self._signalled_at: float | None = None
        self._failure: list[FrameType] | None = None
        self._forward_hooks = sys.modules["torch.nn.modules.module"]._global_forward_pre_hooks
        torch_api.hook_updates(self._guarded(self._before_step))
        torch_api.hide_from_dynamo(self._before_forward.__func__)  # type: ignore[attr-defined]
        # A script that builds another model, as after running out of memory, needs the room.
        torch().nn.modules.module.register_module_parameter_registration_hook(self._unpin)

    def describe(self) -> dict[str, Any]:
        saver, state = self._saver, self._state
        return {
            "step": state.step if state else None,
            "refusal": self._refusal,
            "holds_sigterm": sigterm.is_held(),
            "busy": saver.busy or self._request is not None,
            "answered": saver.answered,
            "outcomes": list(saver.outcomes),
        }

    def _guarded(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            try:
                return None if self._refusal else hook(*arguments)
            except Exception as error:
                self._refuse(str(error) if isinstance(error, RescueError) else repr(error))
                return None

        return guarded

    def _refuse(self, reason: str) -> None:
        """This rank will save nothing from now on."""
        self._refusal, self._state = frames.text(reason, 1500), None
        self._stand_down()
        self._saver.note("failed", self._file.path, None, reason)
        self._probe.report_now()

    def disown(self) -> None:
        """In a forked child, such as a loader's worker, which has a copy of this and its hooks."""
        self._refusal, self._state = "this is a forked child", None
        self._forward_hooks.pop(_HOOK_KEY, None)
        sigterm.release()

    def _stand_down(self) -> None:
        self._forward_hooks.pop(_HOOK_KEY, None)
        sigterm.deliver()

    # Starting

    def _identify(self, objects: dict[str, Any], survey: models.Survey) -> None:
        grouped = torch_api.default_group() is not None
        self._rank, self._world = torch_api.rank_and_size() if grouped else (0, 1)
        job = rescue_file.job_digest(objects, self._settings.get("restart_args", []), not grouped)
        self._buckets = BucketOrder(survey, self._world)
        self._file = RescueFile(self._folder, job, self._buckets.read)
        # Peers wait in a collective meanwhile, and must not meet its timeout.
        self._hold_limit_s = min(SAVE_TIMEOUT_S, (torch_api.group_timeout(None) or 1e9) / 3)

    def _check(self, objects: dict[str, Any], survey: models.Survey) -> bool:
        """Raises RescueError unless this rank holds the whole state. True if that is on a GPU."""
        modules = [o for o in objects.values() if isinstance(o, torch().nn.Module)]
        optimizers = [o for o in objects.values() if isinstance(o, torch().optim.Optimizer)]
        if not optimizers:
            optimizers = [objects.setdefault("optimizer", survey.optimizer_of(objects))]
        self._compiles = survey.has_compiled_module
        self._identify(objects, survey)
        survey.check_not_sharded(optimizers[0])
        if self._world > 1:
            survey.check_replicated(modules, optimizers, self._world)
        devices = {p.device for module in modules for p in module.parameters()} - {
            torch().device("cpu")
        }
        if devices and (len(devices) > 1 or next(iter(devices)).type != "cuda"):
            raise RescueError("the model must be on the CPU, or on one CUDA device for each rank")
        if devices and not self._settings.get("cuda"):
            raise RescueError("no GPU has run a rescue yet, so on CUDA it needs --rescue-cuda")
        if devices:  # now, since making a stream could block once the GPU hangs
            self._saver.stream = torch().cuda.Stream(next(iter(devices)))
        return bool(devices)

    def _track(self, objects: dict[str, Any], step: int, cuda: bool) -> TrainingState:
        self._state, self._thread = TrainingState(objects, step, cuda), get_ident()
        sigterm.hold()
        return self._state

    def resume(self, step: int, given: dict[str, Any]) -> int:
        """Raises RescueError if the rescue is damaged. Other refusals only turn rescue off."""
        objects = {
            name: models.unwrap_optimizer(thing)
            if isinstance(thing, torch().optim.Optimizer)
            else models.unwrap(thing)
            if isinstance(thing, torch().nn.Module)
            else thing
            for name, thing in given.items()
        }
        self._named, self._refusal, self._state = True, None, None
        cuda = self._guarded(self._check)(objects, models.Survey())
        if self._refusal:
            return step
        try:
            state = self._best_rescue(objects, step)
        except RescueError as error:
            self._refuse(str(error))
            raise
        if state:
            restore.apply(state, objects)
            self._restore_bucket_order(objects)
            step = state["step"]
            self._saver.note("loaded", self._file.path, step)
        self._guarded(self._track)(objects, step, cuda)
        self._probe.report_now()
        return step

    def _restore_bucket_order(self, objects: dict[str, Any]) -> None:
        own = None
        with contextlib.suppress(RescueError):  # peers wait, whatever has become of the file
            if (found := self._file.read()) and not self._file.foreign(found[1]):
                own = found[1].get("bucket_order")
        if self._buckets and self._world > 1:
            self._buckets.restore(own, restore.Peers(objects).maxima)

    def _best_rescue(self, objects: dict[str, Any], step: int) -> dict[str, Any] | None:
        state = error = None
        try:
            state = self._find_own(objects)
            state = state if state and state["step"] > step else None
            if state:
                self._file.check_sums()
        except RescueError as damage:
            state, error = None, str(damage)
        if self._world > 1:
            return restore.agree(state, error, self._file.path, objects)
        if error:
            raise RescueError(error)
        return state

    def _find_own(self, objects: dict[str, Any]) -> dict[str, Any] | None:
        state, reason = restore.find(self._file, objects)
        if reason:
            self._saver.note("failed", self._file.path, None, reason)
        elif state:
            self._saver.note("found", self._file.path, state["step"])
        return state

    def _adopt(self, optimizer: Any) -> None:
        """Without resume(): the optimizer that has just stepped, and the model that it trains."""
        if id(optimizer) in self._replaced:
            raise RescueError("several optimizers take steps; name them all in ddpwatch.resume()")
        if self._state and (before := self._state.objects()["optimizer"]) is not None:
            self._replaced.add(id(before))
        survey = models.Survey()
        survey.check_not_sharded(optimizer)
        objects = {"model": survey.model_of(optimizer), "optimizer": optimizer}
        cuda = self._check(objects, survey)
        done = max(self._steps, torch_api.steps_of(optimizer))
        self._find_own(objects)
        self._track(objects, done - 1, cuda)

    # The hooks of each step

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A subclass's step may call its base class's, and both run the hooks.
        self._depth = torch_api.steps_under_way(sys._getframe()) if self._depth else 1
        if self._state is None or self._depth > 1:
            return None
        if self._probe.captures_graph:
            raise RescueError("the optimizer's step is in a CUDA graph, where it can't be followed")
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        self._boundary()
        if not callable(closure):
            self._begin_update()
            return None

        def with_update_after() -> Any:  # Lightning runs forward and backward in here
            loss = closure()
            self._guarded(self._begin_update)()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": with_update_after}
        return (args[0], with_update_after, *args[2:]), kwargs

    def _begin_update(self) -> None:
        if self._saver.busy:
            self._await_save(self._hold_limit_s)  # one that is later finds the state changed
        if self._state:
            self._state.begin_update()

    def after_step(self, optimizer: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if self._state is None and not self._refusal:  # no hook has seen this step begin
            self._depth = torch_api.steps_under_way(sys._getframe()) - 1
        if self._depth <= 0:
            self._depth, self._steps = 0, self._steps + 1
            self._guarded(self._after_step)(optimizer)

    def _after_step(self, optimizer: Any) -> None:
        if not self._named and not (self._state and self._state.name_of(optimizer)):
            self._adopt(optimizer)
        state = self._state
        if state is None or not (name := state.name_of(optimizer)):
            raise RescueError("an optimizer takes steps that was not given to ddpwatch.resume()")
        state.end_update(name)
        if self._buckets and get_ident() == self._thread:
            self._buckets.learn()
        self._failure = None  # the script caught that sys.exit
        # On no module, so that pickles and copies of the model stay as they are.
        if not self._compiles and not torch_api.has_compiled():
            self._forward_hooks[_HOOK_KEY] = self._before_forward

    def _before_forward(self, module: Any, _inputs: Any) -> None:
        if torch().compiler.is_compiling() or (state := self._state) is None:
            return
        ours = id(module) in state.layers or isinstance(
            module, torch().nn.parallel.DistributedDataParallel
        )
        if ours and module.training and torch().is_grad_enabled() and get_ident() == self._thread:
            self._guarded(self._boundary)()

    def _boundary(self) -> None:
        state = self._state
        if state is None or not state.awaits_boundary:
            return
        self._forward_hooks.pop(_HOOK_KEY, None)
        state.note_boundary()
        if sigterm.has_come():
            state.await_gpu()
            self._save_and_end([])
        elif self._request:
            state.await_gpu()
            self._serve([])

    def _unpin(self, *_: object) -> None:
        if self._state:
            self._state.pinned = []

    # Saving

    def _serve(self, stack: list[FrameType]) -> None:
        request, state = self._request, self._state
        if (
            request
            and state
            and self._saver.start(Save(state, self._file, self._rank, stack, *request[:2]))
        ):
            self._request = None

    def _await_save(self, limit_s: float = SAVE_TIMEOUT_S) -> bool:
        """A long wait stops the watchdog's clocks, or it would look like a hang."""
        if self._saver.wait(1.0):
            return True
        self._probe.pause(+1)
        try:
            return self._saver.wait(max(0.0, limit_s - 1.0))
        finally:
            self._probe.pause(-1)

    def _save_and_wait(self, stack: list[FrameType]) -> None:
        if self._await_save() and self._state:
            self._saver.start(Save(self._state, self._file, self._rank, stack))
            self._await_save()

    def _save_and_end(self, stack: list[FrameType]) -> None:
        self._terminating = True
        self._save_and_wait(stack)
        sigterm.deliver()

    def poll(self, settings: dict[str, Any], own_name: str) -> None:
        self._settings, state, now = settings, self._state, monotonic()
        if settings.get("ask", 0) != self._taken:
            self._taken, self._request = settings.get("ask", 0), None
            if settings.get("by") == own_name:
                self._request = self._taken, settings.get("fresh_s", 0.0), now
        if (
            self._request
            and self._request[1]
            and (settings.get("ending") or settings.get("stopping"))
        ):
            self._request = None  # a periodic one, which waits for a step that will never come
        if self._probe.has_compiled_steps and not self._refusal:
            self._refuse("the optimizer's step is compiled, so its update can't be followed")
        if state is None:
            self._saver.answered, self._request = self._taken, None
            return
        if settings.get("ending"):  # the watchdog asks for its own rescue, and then signals
            sigterm.deliver()
        elif sigterm.has_come() and not self._terminating:
            self._signalled_at = self._signalled_at or now
        elif self._was_ending:  # its verdict was withdrawn
            sigterm.hold()
        self._was_ending = bool(settings.get("ending"))
        ready = state.is_at_boundary
        if self._request and (
            ready or (now - self._request[2] >= BOUNDARY_WAIT_S and not self._request[1])
        ):
            self._serve(self._training_stack())
        if self._signalled_at and now - self._signalled_at >= BOUNDARY_WAIT_S:
            self._signalled_at = None
            start_new_thread(self._save_and_end, (self._training_stack(),))

    def _training_stack(self) -> list[FrameType]:
        return self._failure or list(frames.walk(frames.current().get(self._thread)))

    def note_failure(self, error: BaseException | None) -> None:
        """Call it while the exception is handled: its frames keep the model alive until then."""
        if self._state and self._failure is None:
            self._state.pin()
            self._failure = [frame for frame, _ in exceptions.raised_in(error)] if error else []

    def at_exit(self, failed: bool) -> None:
        """A rank whose peer has died exits too soon for the watchdog to ask it."""
        wanted = failed or sigterm.has_come() or self._settings.get("stopping")
        # Once NCCL has given up on a collective, a queued update may run on bad gradients.
        if wanted and self._state and not (failed and self._saver.stream and self._world > 1):
            self.note_failure(getattr(sys, "last_value", None))
            self._save_and_wait(self._failure or [])
        elif self._state:
            self._await_save()  # a thread that is inside torch at exit would abort the process
        self._state = self._failure = None
        self._stand_down()
