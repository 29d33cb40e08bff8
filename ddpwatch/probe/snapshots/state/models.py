"""Recognizes torch's modules and optimizers, and sees through their wrappers."""

from __future__ import annotations

import gc
import sys
from typing import Any

from ..storage.parts import RescueError

# Their state can't be read without collectives, or is kept where no state_dict() shows it.
_UNSERVED = {
    "FullyShardedDataParallel": "FSDP1; use fully_shard (FSDP2), or torch.distributed.checkpoint",
    "DeepSpeedEngine": "DeepSpeed; use its own save_checkpoint",
    "ZeROOptimizer": "DeepSpeed; use its own save_checkpoint",
}


def torch() -> Any:
    return sys.modules["torch"]


def is_a(thing: object, name: str) -> bool:
    """Checks the class by its name, so that its library need not be imported."""
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def is_module(thing: object) -> bool:
    return isinstance(thing, torch().nn.Module)


def is_optimizer(thing: object) -> bool:
    return isinstance(thing, torch().optim.Optimizer)


def check_served(name: str, thing: Any) -> None:
    for kind in {type(each) for each in (thing.modules() if is_module(thing) else [thing])}:
        for base in kind.__mro__:
            if how := _UNSERVED.get(base.__name__):
                raise RescueError(f"`{name}` is sharded by {how}")


def _wrapped_child(module: Any) -> str | None:
    """Returns the name of the child that holds the model, if this is DDP's or compile's wrapper."""
    nn = torch().nn
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrap(module: Any) -> Any:
    while name := _wrapped_child(module):
        module = module._modules[name]
    return module


def plain_keys(model: Any, keys: list[str]) -> list[str]:
    """Removes the prefixes of wrappers, which may be around submodules too, from state keys."""
    inner = ((path, _wrapped_child(module)) for path, module in model.named_modules())
    prefixes = [(f"{path}.".lstrip("."), f"{name}.") for path, name in inner if name]
    for path, name in reversed(prefixes):  # the innermost first, while the paths still match
        keys = [path + k[len(path + name) :] if k.startswith(path + name) else k for k in keys]
    return keys


def wrapped_optimizers(thing: Any) -> list[Any]:
    """Lists an optimizer and those inside it, as in Lookahead or accelerate's wrapper."""
    found = [thing]
    for each in found:
        inner = filter(is_optimizer, getattr(each, "__dict__", {}).values())
        found += [optimizer for optimizer in inner if all(optimizer is not f for f in found)]
    return found


def trained_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _instances(kind: type) -> list[Any]:
    # isinstance would run the code of any proxy object.
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def model_of(optimizer: Any) -> Any:
    """Searches the heap for the outermost module that has all of the optimizer's parameters."""
    modules = [module for module in _instances(torch().nn.Module) if "_modules" in vars(module)]
    trained = set(map(id, trained_by(optimizer)))
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = (module for module in modules if id(module) not in children)
    owners = [module for module in roots if trained <= set(map(id, module.parameters()))]
    if not owners:
        raise RescueError(
            "no single nn.Module has all of the optimizer's parameters; name the parts in"
            " ddpwatch.resumable()"
        )
    largest = max(owners, key=lambda module: len(list(module.parameters())))
    check_served("model", largest)
    return unwrap(largest)


def optimizers_of(modules: list[Any]) -> list[Any]:
    """Searches the heap for the outermost optimizers that train these modules."""
    named = {id(parameter) for module in modules for parameter in module.parameters()}
    built = (each for each in _instances(torch().optim.Optimizer) if "param_groups" in vars(each))
    found = [each for each in built if named & set(map(id, trained_by(each)))]
    inner = {id(each) for outer in found for each in wrapped_optimizers(outer)[1:]}
    return [each for each in found if id(each) not in inner]
