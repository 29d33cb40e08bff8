"""Knows when the training state is that of a whole step, without copying the large part of it.

Weights and the optimizer's moments change only in the optimizer's update, so they are read in
place. All else is copied at the *boundary*, the first forward pass after an update: by then the
script has also stepped its schedule.
"""

from __future__ import annotations

import collections
import weakref
from types import FrameType
from typing import Any, Callable

from .. import frames
from . import models
from .buffers import BufferCopier, BufferCopy
from .copies import StateCopy
from .cuda import QueuedStep, finished_on_gpu
from .models import RescueError, torch

MAX_QUEUED_STEPS = 8  # by which a CPU may be ahead of its GPU


def _reference(thing: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing


class Boundary:
    """The small part of the state after `step` steps."""

    def __init__(self, step: int, buffers: BufferCopy, versions: int) -> None:
        self.step, self.buffers, self.versions = step, buffers, versions
        self.objects: dict[str, StateCopy] = {}
        self.groups: dict[str, list[dict[str, Any]]] = {}  # each optimizer's hyperparameters
        self.queued: QueuedStep | None = None


class TrainingState:
    """The objects to rescue. The caller keeps `state_dicts` and `begin_update` from overlapping.

    It holds them strongly only from a boundary to the update, so that they outlive an exception
    in that step, and are otherwise freed as usual.
    """

    def __init__(self, objects: dict[str, Any], step: int, cuda: bool) -> None:
        self.step = self.first_step = step
        self._cuda, self._objects = cuda, {name: _reference(o) for name, o in objects.items()}
        self._optimizers = [n for n, o in objects.items() if isinstance(o, torch().optim.Optimizer)]
        model = models.model_in(objects)
        self._others = [
            n for n, o in objects.items() if o is not model and n not in self._optimizers
        ]
        self._updates = dict.fromkeys(self._optimizers, 0)
        modules = [o for o in objects.values() if isinstance(o, torch().nn.Module)]
        self.layers = {id(m) for each in modules for m in each.modules() if m._parameters}
        model = torch().nn.Module() if model is None else model
        # Not weak references to the parameters, which would make torch refuse to swap them.
        self._parameters = [module._parameters for module in model.modules() if module._parameters]
        self._buffers = BufferCopier(model)
        self._on_free = weakref.ref(model, self._let_go)
        self._boundaries: collections.deque[Boundary] = collections.deque(
            maxlen=MAX_QUEUED_STEPS if cuda else 1
        )
        self._changes_every_step: dict[str, bool] = {}
        self.pinned: list[Any] = []
        self.updating = False
        self._next: Boundary | None = self._after_update()

    def _let_go(self, _model: object) -> None:
        self._boundaries.clear()
        self._buffers.clear()
        self._parameters = []

    @property
    def alive(self) -> bool:
        return all(reference() is not None for reference in self._objects.values())

    @property
    def awaits_boundary(self) -> bool:
        """With several optimizers, a step is whole only when each has taken it."""
        return self._next is not None and len(set(self._updates.values())) == 1

    @property
    def is_at_boundary(self) -> bool:
        return self._next is None and not self.updating

    def await_gpu(self) -> None:
        """For a save of a healthy job, whose GPU may not have finished the step yet."""
        if queued := self._boundaries[-1].queued:
            queued.await_finish()

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    def objects(self) -> dict[str, Any]:
        return {name: reference() for name, reference in self._objects.items()}

    def learnt(self) -> tuple[str, ...]:
        """The paths, in the rescue, of the model's parameters and the optimizers' state."""
        keys: list[str] = []
        if (model := models.model_in(self.objects())) is not None:
            keys = models.plain_keys(model, [name for name, _ in model.named_parameters()])
        return (
            *(f"model.{key}." for key in keys),
            *(f"{name}.state." for name in self._optimizers),
        )

    def name_of(self, optimizer: Any) -> str | None:
        return next((n for n in self._optimizers if self._objects[n]() is optimizer), None)

    def pin(self) -> None:
        self.pinned = list(self.objects().values())

    def _versions(self) -> int:
        """Changes with any in-place write to a parameter, except one through `.data`."""
        return sum(
            [p._version for each in self._parameters for p in each.values() if p is not None]
        )

    def _after_update(self) -> Boundary:
        """Buffers are copied now, since the next forward pass changes them."""
        return Boundary(self.step, self._buffers.copy(), self._versions())

    def _fill(self, boundary: Boundary) -> Boundary:
        for name in self._others:
            boundary.objects[name] = StateCopy(self._objects[name]().state_dict())
        for name in self._optimizers:
            boundary.groups[name] = [
                {**group, "lr": group["lr"].clone()}
                if torch().is_tensor(group.get("lr"))
                else {**group}
                for group in self._objects[name]().param_groups
            ]
        return boundary

    def _changed(self, boundary: Boundary) -> dict[str, bool]:
        """Since the last boundary: for each object, and under "" for the learning rates."""
        last = self._boundaries[-1]
        changed = {
            name: self._changes_every_step.get(name, True) and copy.differs_from(last.objects[name])
            for name, copy in boundary.objects.items()
        }
        rates = [[g.get("lr") for gs in b.groups.values() for g in gs] for b in (last, boundary)]
        return {**changed, "": self._changes_every_step.get("", True) and rates[0] != rates[1]}

    def note_boundary(self) -> None:
        boundary = self._next
        if boundary is None or not self.awaits_boundary:
            return
        self._fill(boundary).versions = self._versions()
        if self._cuda:
            boundary.queued = QueuedStep({n: self._objects[n]() for n in self._optimizers})
        elif self._boundaries:
            self._changes_every_step = self._changed(boundary)
        self._boundaries.append(boundary)
        self._next = None
        self.pin()

    def begin_update(self) -> None:
        self.updating = True
        if self._next is not None or not self._boundaries:
            return
        boundary = self._boundaries[-1]
        if boundary.queued:
            boundary.queued.note_next_update()
        for name, copy in boundary.objects.items():
            epoch = copy.value.get("last_epoch") if isinstance(copy.value, dict) else None
            if getattr(self._objects[name](), "last_epoch", epoch) != epoch:
                raise RescueError(
                    f"`{name}` is stepped between a forward pass and optimizer.step(), so its state"
                    " belongs to no one step; step it right after the optimizer"
                )

    def end_update(self, name: str) -> None:
        self._updates[name] += 1
        self.step = self.first_step + self._updates[self._optimizers[0]]
        self._next, self.pinned, self.updating = self._after_update(), [], False

    def _is_past_boundary(self, stack: list[FrameType]) -> bool:
        """Under torch.compile no hook sees the forward pass begin, but the stack shows it."""
        files = [(frame.f_code.co_filename, frame.f_code.co_name) for frame in stack]
        forward = any(name == "_call_impl" for _, name in files)
        training = getattr(models.model_in(self.objects()), "training", False)
        return (forward and training) or any("/torch/autograd/" in file for file, _ in files)

    def _between_steps(self, pending: Boundary, stack: list[FrameType]) -> Boundary:
        """The script is after an update. That is a whole step if it has updated all else too."""
        boundary = self._fill(Boundary(pending.step, pending.buffers, pending.versions))
        if self._is_past_boundary(stack):
            return boundary
        changed = self._changed(boundary) if self._boundaries else {}
        running = {id(frames.scope(frame).get("self")) for frame in stack}
        for name, copy in boundary.objects.items():
            updated = self._changes_every_step.get(name) and changed[name]
            if copy.value != {} and (not updated or id(self._objects[name]()) in running):
                raise RescueError(f"`{name}` may not have been updated for step {self.step} yet")
        if self._changes_every_step.get("") and not changed[""]:
            raise RescueError(f"the schedule has not been stepped for step {self.step} yet")
        return boundary

    def last_whole_step(self, stack: list[FrameType]) -> Boundary:
        """`stack` is the training thread's. Raises RescueError if no step is whole."""
        if not self.alive:
            raise RescueError("the script has let go of its model or its optimizer")
        if self._cuda:
            return finished_on_gpu(self._boundaries)
        if self.updating or (self._next and not self.awaits_boundary):
            raise RescueError(f"the optimizer is in the middle of step {self.step + 1}")
        return self._between_steps(self._next, stack) if self._next else self._boundaries[-1]

    def check_unchanged(self, boundary: Boundary) -> None:
        if boundary.queued:
            boundary.queued.check_not_overwritten()
        latest = boundary.step == self.step and not self.updating
        weights = boundary.versions == self._versions() if latest else bool(boundary.queued)
        copies = all(copy.is_intact() for copy in boundary.objects.values())
        if not (weights and copies and boundary.buffers.is_intact()):
            raise RescueError(f"the state has been changed in place since step {boundary.step}")

    def state_dicts(self, boundary: Boundary) -> dict[str, Any]:
        """Its large tensors are the live ones, so call `check_unchanged` once they are written."""
        found = {name: copy.value for name, copy in boundary.objects.items()}
        if (model := models.model_in(self.objects())) is not None:
            live = model.state_dict()
            buffers = boundary.buffers.by_key()
            values = [buffers.get(key, value) for key, value in live.items()]
            found["model"] = dict(zip(models.plain_keys(model, list(live)), values))
        for name in self._optimizers:
            saved = found[name] = self._objects[name]().state_dict()
            for group, then in zip(saved["param_groups"], boundary.groups[name]):
                group.update(StateCopy({k: v for k, v in then.items() if k != "params"}).value)
            if boundary.queued:
                saved["state"] = boundary.queued.with_host_state(name, saved["state"])
        return found
