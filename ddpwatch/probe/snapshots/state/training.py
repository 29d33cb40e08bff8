"""The state that no state_dict() holds: pending gradients, modes, and parameters of no module."""

from __future__ import annotations

from typing import Any, Iterable

from . import models, objects, shards
from .encoding import Learnt
from .models import is_module, is_optimizer, torch

_MARK = "_ddpwatch_version"
_DDP_FLAG = "require_forward_param_sync"  # whether the next forward pass broadcasts the buffers


class Gradients:
    """Tells whether an optimizer's gradients are spent, and so need not be copied.

    They are if the script makes new ones for each update, and none has changed since the last.
    """

    def __init__(self) -> None:
        self._renewed: dict[int, bool] = {}

    @staticmethod
    def _samples(optimizer: Any) -> list[Any]:
        groups = [group["params"] for group in optimizer.param_groups if group["params"]]
        ends = (groups[0], reversed(groups[-1])) if groups else ()
        found = (next((p.grad for p in each if p.grad is not None), None) for each in ends)
        return [gradient for gradient in found if gradient is not None]

    def note_update(self, optimizer: Any) -> None:
        samples = self._samples(optimizer)
        is_new = not any(_MARK in vars(gradient) for gradient in samples)
        self._renewed[id(optimizer)] = is_new and id(optimizer) in self._renewed
        for gradient in samples:
            vars(gradient)[_MARK] = gradient._version

    def are_spent(self, optimizer: Any) -> bool:
        unchanged = all(vars(each).get(_MARK) == each._version for each in self._samples(optimizer))
        return unchanged and self._renewed.get(id(optimizer), False)


class Trainables:
    """The modules and optimizers among the named objects. Keep it no longer than needed."""

    def __init__(self, named: Iterable[Any]) -> None:
        found = [member for thing in named for member in objects.members(thing)]
        self.modules = list(filter(is_module, found))
        self.optimizers = list(filter(is_optimizer, found))
        self.has_other_objects = len(found) > len(self.modules) + len(self.optimizers)
        with shards.as_sharded():
            held = {id(p): p for module in self.modules for p in module.parameters()}
        trained = {id(p): p for each in self.optimizers for p in models.trained_by(each)}
        self._loose = [parameter for key, parameter in trained.items() if key not in held]
        self._trained = list(trained.values())
        self.parameters = [*held.values(), *self._loose]

    def _layers(self) -> list[Any]:
        return [layer for module in self.modules for layer in models.unwrap(module).modules()]

    def _wrappers(self) -> list[Any]:
        layers = (layer for module in self.modules for layer in module.modules())
        return [layer for layer in layers if _DDP_FLAG in vars(layer)]

    def state(self, gradients: Gradients) -> dict[str, Any]:
        spent = {
            id(parameter)
            for optimizer in self.optimizers
            if any(map(gradients.are_spent, models.wrapped_optimizers(optimizer)))
            for parameter in models.trained_by(optimizer)
        }
        pending = {
            number: parameter.grad
            for number, parameter in enumerate(self.parameters)
            if parameter.grad is not None and id(parameter) not in spent
        }
        return {
            "loose": Learnt(self._loose),
            "gradients": pending,
            "requires_grad": [parameter.requires_grad for parameter in self.parameters],
            "training": [layer.training for layer in self._layers()],
            "broadcasts": [bool(vars(wrapper)[_DDP_FLAG]) for wrapper in self._wrappers()],
        }

    def restore(self, state: dict[str, Any], restorer: objects.Restorer, *, modes: bool) -> None:
        """`modes` is False for a script that may have been edited, which sets its own."""
        with torch().no_grad():
            for parameter, saved in zip(self._loose, state["loose"]):
                parameter.copy_(restorer.owned(saved, parameter))
        if len(state["requires_grad"]) == len(self.parameters):
            for number, parameter in enumerate(self.parameters):
                saved = state["gradients"].get(number)
                parameter.grad = None if saved is None else restorer.owned(saved, parameter)
        for wrapper, flag in zip(self._wrappers(), state["broadcasts"]):
            setattr(wrapper, _DDP_FLAG, flag)
        if modes:
            for parameter, flag in zip(self.parameters, state["requires_grad"]):
                parameter.requires_grad = flag
            for layer, flag in zip(self._layers(), state["training"]):
                layer.training = flag

    def are_finite(self) -> bool:
        """Minus infinity passes, since a mask may hold it."""
        peaks: dict[object, list[Any]] = {}
        for parameter in self._trained or self.parameters:
            data = shards.local(parameter).detach()
            is_number = data.is_floating_point() and data.element_size() > 1
            if parameter.requires_grad and is_number and data.numel() and not data.is_sparse:
                peaks.setdefault((data.device, data.dtype), []).append(data.amax())
        return all(torch().stack(each).amax().item() < float("inf") for each in peaks.values())

    def layout(self) -> list[Any]:
        """Returns what must be equal in a script that is to load this state."""
        lazy = torch().nn.parameter.is_lazy
        shapes = [None if lazy(each) else list(each.shape) for each in self.parameters]
        groups = [[len(group["params"]) for group in o.param_groups] for o in self.optimizers]
        return [shapes, groups]

    def settings(self) -> list[Any]:
        """Lists each optimizer's class, and the numbers that it was built with."""
        kinds = (bool, int, float, tuple, list)
        return [
            [
                type(optimizer).__name__,
                {k: repr(v) for k, v in sorted(optimizer.defaults.items()) if type(v) in kinds},
            ]
            for optimizer in self.optimizers
            if hasattr(optimizer, "defaults")
        ]
