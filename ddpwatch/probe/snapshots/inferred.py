"""`resume`, and --rescue for an unchanged script, whose boundaries have to be found.

When a snapshot is due, the training thread is traced from the update until the next boundary.
That leaves no hook on a model, to be pickled, exported or compiled with it.

In `for step in range(start, steps)`, the boundary is the top of the loop, and its variable is the
step. Elsewhere it is the first training forward pass of a named module, and updates are counted.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from _thread import get_ident
from time import monotonic
from types import FrameType
from typing import Any, Callable

from .. import frames, torch_api
from ..stacks import variables
from . import named
from .call_sites import CountedLoop
from .host import Host
from .job import JobFolder
from .session import Declined, Session
from .state import aliases, models, objects
from .state.encoding import Encoder
from .state.models import torch
from .state.objects import Restorer
from .state.training import Gradients, Trainables
from .storage.parts import RescueError
from .storage.rescue_file import RescueFile

MAX_UPDATES_TRACED = 200
_FORWARD_PASSES = ("_call_impl", "compile_wrapper")


def _reference(thing: Any) -> Callable[[], Any]:
    """The script must be able to free its model, as after running out of memory."""
    with contextlib.suppress(TypeError):
        if models.is_module(thing) or models.is_optimizer(thing) or hasattr(thing, "optimizer"):
            return weakref.ref(thing)
    return lambda: thing


class Inferred:
    """One call of `resume`, or one optimizer of an unchanged script. Its hooks never raise."""

    def __init__(
        self, host: Host, given: dict[str, Any], loop: CountedLoop | None, *, resumes: bool
    ) -> None:
        self._host = host
        self._loop = loop
        self.resumes = resumes
        self._objects = {name: _reference(thing) for name, thing in given.items()}
        # A wrapper such as DDP may be all that keeps itself alive, while the script uses its model.
        self._inner = {
            n: _reference(models.unwrap(o)) for n, o in given.items() if models.is_module(o)
        }
        self._first_tensors = aliases.FirstTensors(given)
        self.session = Session(host, self._capture, resumes=resumes)
        self.schedule = self.session.schedule
        self._around = named.Surroundings()
        self._gradients = Gradients()
        optimizers = Trainables(given.values()).optimizers
        self._owners = {
            id(each): number
            for number, optimizer in enumerate(optimizers)
            for each in models.wrapped_optimizers(optimizer)
        }
        self._counts = [0] * max(1, len(optimizers))
        self._strangers = named.WeakList()
        self._first_step = self._least_step = self._updates = 0
        self._began = monotonic()
        self._turns: list[int] = []  # the loop's variable at the last two updates that differ
        self._after_update: dict[str, Any] = {}
        self._traced_since: int | None = None
        self._layers: set[int] = set()
        self._frame: FrameType | None = None  # the loop's, while it is traced
        self._scope: dict[str, Any] | None = None
        self._last_line = 0
        self._dynamo_callback = torch_api.dynamo_callback()
        torch_api.hide_from_dynamo(Inferred._on_call)
        torch_api.hide_from_dynamo(Inferred._on_line)

    @property
    def job(self) -> JobFolder | None:
        return self.session.job

    def _named(self) -> dict[str, Any]:
        found = {name: reference() for name, reference in self._objects.items()}
        found.update({n: inner() for n, inner in self._inner.items() if found[n] is None})
        if any(thing is None for thing in found.values()):
            raise Declined
        return found

    def optimizers(self) -> list[Any]:
        things = (reference() for reference in self._objects.values())
        return list(filter(models.is_optimizer, things)) or [o for o, _ in self._strangers.items()]

    def owns(self, optimizer: Any) -> bool:
        return id(optimizer) in self._owners and all(
            r() is not None for r in self._objects.values()
        )

    # The start

    def resume(self, call: dict[str, Any], step: int, *, is_first: bool) -> int:
        """Loads a snapshot that is not behind `step`, and returns the step to go on from."""
        host = self._host
        given = self._named()
        self._first_step = step
        identity = named.identify(host, call, given)
        refusal = named.refusal_of(host, given)
        found = self.session.start(identity, refusal, step, is_small=named.is_small(given))
        restorer = Restorer()
        if found and found.part:
            saved = found.part.state()
            is_resized = bool(found.part.others)
            states = named.merged(saved)
            path = found.part.path
            step = found.part.head["step"]
            kept = {
                n: o for n, o in given.items() if not (is_resized and objects.belongs_to_rank(o))
            }
            restorer.restore_all(kept, states, saved.get("replaced", ()))
            Trainables(given.values()).restore(saved["training"], restorer, modes=False)
            if not is_resized:
                self._around.restore(saved["around"], restorer)
            named.note_loaded(host, path, step, given.keys() - states.keys())
        elif self.job and is_first:
            file = RescueFile(self.job.peers, given, host.settings)
            file.find(host.places.disk)
            if file.news:
                host.note("failed", host.places.disk, None, file.news)
            if file.state and file.state["step"] > step:
                step = file.state["step"]
                restorer.restore_all(given, file.state)
                named.note_loaded(host, file.path, step, given.keys() - file.state.keys())
        self._first_step = step
        self._began = monotonic()
        return step

    def adopt(self, call: dict[str, Any], step: int) -> None:
        """Nothing is loaded, and no rank waits for another, which may have no optimizer."""
        given = self._named()
        self._first_step = step
        identity = named.identify(self._host, call, given)
        refusal = named.refusal_of(self._host, given)
        is_small = named.is_small(given)

        def start() -> None:
            try:
                found = self.session.start(identity, refusal, 0, is_small=is_small)
            except RescueError as error:
                self.schedule.refuse(str(error))
                return
            # A restart that begins again from step 0 must not replace a later step.
            self._least_step = found.part.head["step"] if found and found.part else 0

        self.schedule.in_background(start)
        self.schedule.await_helper(0.1)

    # Updates

    def note_scaler(self, _scaler: Any) -> None:
        """A scaler that is not named is the script's to restore."""

    def note_update(self, optimizer: Any, *, skipped: bool) -> None:
        if self.schedule.refusal or self._host.captures_graph:
            return
        if id(optimizer) not in self._owners:
            self._strangers.setdefault(optimizer, [0])[0] += 1
        if id(optimizer) in self._owners or not self._owners:
            self._counts[self._owners.get(id(optimizer), 0)] += 1
        if not skipped:
            self._gradients.note_update(optimizer)
        self._updates += 1
        frame = self._note_turn()
        if self._loop is None and max(self._counts) - min(self._counts) > 1:
            self.schedule.refuse(
                "the optimizers step at different rates, so it is not clear what a step is; use"
                " ddpwatch.resumable()"
            )
        elif self._traced_since is not None:
            self._note_generators()
            if self._updates - self._traced_since > MAX_UPDATES_TRACED:
                self._stop_tracing()
                self.schedule.refuse(
                    "no boundary between two steps was found; use ddpwatch.resumable()"
                )
        elif self.schedule.is_due([self._updates], self._ahead) and (frame or self._loop is None):
            self._trace(frame)
        else:
            self.schedule.passed([self._updates])

    def _ahead(self, seconds: float) -> list[int]:
        rate = self._updates / (monotonic() - self._began)
        return [self._updates + 1 + int(seconds * rate)]

    def _note_turn(self) -> FrameType | None:
        """Returns the counted loop's frame, if the update is inside that loop."""
        if (loop := self._loop) is None:
            return None
        frame = next((f for f in frames.walk(sys._getframe()) if f.f_code is loop.code), None)
        if frame is None or frame.f_lineno not in loop.body:
            return None
        scope = frame.f_globals if loop.code.co_name == "<module>" else variables.of(frame)
        turn = scope.get(loop.variable, frame.f_globals.get(loop.variable))
        if type(turn) is int and self._turns[-1:] != [turn]:
            self._turns = [*self._turns[-1:], turn]
        return frame

    def has_finished(self, *, exited_in_loop: bool, warned: bool) -> bool:
        loop = self._loop
        turns = self._turns
        if exited_in_loop or not self._updates:
            return False
        if loop is None or loop.end is None or not turns:
            return not warned
        return turns[-1] + max(1, turns[-1] - turns[0]) >= loop.end

    # Finding the boundary

    def _trace(self, frame: FrameType | None) -> None:
        if sys.gettrace() is not None:
            self.schedule.refuse("a debugger or coverage is tracing; use ddpwatch.resumable()")
            return
        self._traced_since = self._updates
        self._thread = get_ident()
        self._note_generators()
        with contextlib.suppress(Declined):
            modules = Trainables(self._named().values()).modules
            self._layers = {id(layer) for module in modules for layer in module.modules()}
        self._frame = frame
        self._last_line = 0
        if frame:
            frame.f_trace = self._on_line
        sys.settrace(self._on_call)

    def _note_generators(self) -> None:
        """By the next forward pass, the script may have drawn that step's batch."""
        if self._loop is None:
            with contextlib.suppress(Declined):
                given = {n: o for n, o in self._named().items() if objects.belongs_to_rank(o)}
                copies = objects.light_copies(given)
                self._after_update = {"objects": copies, "around": self._around.state()}

    def _stop_tracing(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        frame = self._frame
        self._frame = None
        self._traced_since = None
        self._scope = None
        if frame:
            frame.f_trace = None
            variables.drop_copy(frame)

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> None:
        if self._dynamo_callback():  # dynamo would compile whatever this calls
            return
        if self._scope is not None:  # the boundary is behind us
            self._stop_tracing()
        elif self._loop is None and frame.f_code.co_name in _FORWARD_PASSES:
            with contextlib.suppress(Declined):
                if len(set(self._counts)) == 1 and self._is_training_forward(frame):
                    self._stop_tracing()
                    self._take(self._first_step + self._counts[0])

    def _is_training_forward(self, frame: FrameType) -> bool:
        if not torch().is_grad_enabled():
            return False
        if frame.f_code.co_name == "compile_wrapper":
            return any(each.training for each in Trainables(self._named().values()).modules)
        module = frame.f_locals.get("self")
        is_ours = models.is_module(module) and id(models.unwrap(module)) in self._layers
        return is_ours and module.training  # type: ignore[union-attr]

    def _on_line(self, frame: FrameType, event: str, _argument: object) -> Any:
        loop = self._loop
        if loop is None or frame is not self._frame or self._scope is not None:
            return None
        last = self._last_line
        line = frame.f_lineno
        self._last_line = line
        if event == "return" or not loop.header <= line < loop.body.stop:
            self._scope = {}
        elif event == "line" and line in loop.body and loop.header <= last < loop.body.start:
            self._scope = frame.f_locals
            turn = self._scope.get(loop.variable, frame.f_globals.get(loop.variable))
            if type(turn) is int:
                self._take(turn - loop.offset)
        return self._on_line

    def _take(self, step: int) -> None:
        self.session.take([self._updates, step], step)
        self.session.commit()
        self.schedule.passed([self._updates])

    def close(self) -> None:
        if self._traced_since is not None and get_ident() == self._thread:
            self._stop_tracing()
        self.session.close()

    # The state

    def _capture(self, encoder: Encoder) -> bytes:
        given = self._named()
        trainables = Trainables(given.values())
        states = {name: objects.state_of(thing) for name, thing in given.items()}
        state = {
            "objects": [{**states, **self._after_update.get("objects", {})}],
            "around": self._after_update.get("around") or self._around.state(),
            "replaced": self._first_tensors.replaced(given),
            "training": trainables.state(self._gradients),
        }
        tree = encoder.document(state)
        self._check(encoder, trainables)
        return tree

    def _check(self, encoder: Encoder, trainables: Trainables) -> None:
        lasting = [optimizer for optimizer, (count,) in self._strangers.items() if count > 1]
        if named.unnamed(lasting, trainables, encoder):
            raise RescueError("an optimizer takes steps that was not given to ddpwatch.resume()")
        if self._first_step + self._counts[0] < self._least_step:
            raise Declined
        named.check_finite(trainables)
