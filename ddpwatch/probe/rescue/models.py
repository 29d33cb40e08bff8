"""Finds the model that an optimizer trains, and tells whether one rank holds all of its state."""

from __future__ import annotations

import gc
import sys
from typing import Any

_SHARDING_CLASSES = {
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "DTensor": "FSDP or tensor parallelism",
    "ShardedTensor": "tensor parallelism",
    "ZeroRedundancyOptimizer": "ZeRO",
    "DeepSpeedEngine": "DeepSpeed",
}


class RescueError(RuntimeError):
    """Its message is for the user: the cause, and the fix if there is one."""


def torch() -> Any:
    return sys.modules["torch"]


def _instances(*classes: type) -> list[Any]:
    # Not isinstance, which would run the code of any proxy object.
    return [found for found in gc.get_objects() if issubclass(type(found), classes)]


def _wrapped(module: Any) -> str | None:
    """The name of the child that holds the model, if this is DDP's or torch.compile's wrapper."""
    nn = torch().nn
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrap(module: Any) -> Any:
    while name := _wrapped(module):
        module = module._modules[name]
    return module


def model_in(objects: dict[str, Any]) -> Any:
    """None unless the object named `model` is an nn.Module. Any other is kept like the rest."""
    model = objects.get("model")
    return model if isinstance(model, torch().nn.Module) else None


def unwrap_optimizer(optimizer: Any) -> Any:
    """Lightning's and accelerate's wrappers pass each step on to the real optimizer."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return unwrap_optimizer(inner) if isinstance(inner, torch().optim.Optimizer) else optimizer


def plain_keys(model: Any, keys: list[str]) -> list[str]:
    """State dict keys without the prefixes of wrappers, which may be around submodules too."""
    inner = ((path, _wrapped(module)) for path, module in model.named_modules())
    prefixes = [(f"{path}.".lstrip("."), f"{name}.") for path, name in inner if name]
    for path, name in reversed(prefixes):  # the innermost first, while the paths still match
        keys = [path + k[len(path + name) :] if k.startswith(path + name) else k for k in keys]
    return keys


def _trained(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Survey:
    """One search of the heap for modules and optimizers. Keep it no longer than needed."""

    def __init__(self) -> None:
        found = _instances(torch().nn.Module, torch().optim.Optimizer)
        self._everything = found
        self.modules = [m for m in found if "_modules" in vars(m)]  # not the half built

    def model_of(self, optimizer: Any) -> Any:
        """The outermost module that has all of the optimizer's parameters."""
        trained = set(map(id, _trained(optimizer)))
        children = {id(child) for module in self.modules for child in module._modules.values()}
        roots = [module for module in self.modules if id(module) not in children]
        owners = [m for m in roots if trained <= set(map(id, m.parameters()))]
        if not owners:
            raise RescueError(
                "no one nn.Module has all of the optimizer's parameters; name the parts in"
                " ddpwatch.resume()"
            )
        return max(map(unwrap, owners), key=lambda module: len(list(module.parameters())))

    def optimizer_of(self, objects: dict[str, Any]) -> Any:
        """For a script that names none, since steps are counted by the optimizer."""
        modules = (o for o in objects.values() if isinstance(o, torch().nn.Module))
        named = {id(parameter) for module in modules for parameter in module.parameters()}
        built = (o for o in self._everything if "param_groups" in vars(o))
        found = [o for o in built if named & set(map(id, _trained(o)))]
        if len(found) != 1 or "optimizer" in objects:
            raise RescueError(
                "steps are counted by a torch optimizer; give it to ddpwatch.resume()"
            )
        return found[0]

    @property
    def has_compiled_module(self) -> bool:
        return any("_orig_mod" in module._modules for module in self.modules)

    def check_not_sharded(self, optimizer: Any) -> None:
        for thing in (*self._everything, *_trained(optimizer)):
            for kind in type(thing).__mro__:
                if how := _SHARDING_CLASSES.get(kind.__name__):
                    raise RescueError(
                        f"the state is sharded by {how}, so no one rank holds all of it; use"
                        " torch.distributed.checkpoint"
                    )

    def check_replicated(self, models: list[Any], optimizers: list[Any], world: int) -> None:
        """Only DDP over the whole world shows that every rank has the same state."""
        replicated = {
            id(parameter)
            for wrapper in self.modules
            if isinstance(wrapper, torch().nn.parallel.DistributedDataParallel)
            if "process_group" in vars(wrapper) and wrapper.process_group.size() == world
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }
        trained = {id(parameter) for each in optimizers for parameter in _trained(each)}
        learning = {id(p) for model in models for p in model.parameters() if p.requires_grad}
        if not trained & learning <= replicated or not replicated:
            raise RescueError(
                "the model is not wrapped in DDP over all ranks, so this rank may hold only a"
                " shard of it, as under tensor or pipeline parallelism"
            )
        if learning & replicated - trained:
            raise RescueError(
                "the optimizer has only some of the trainable parameters, so its state may be a"
                " shard; freeze the others with requires_grad_(False)"
            )
