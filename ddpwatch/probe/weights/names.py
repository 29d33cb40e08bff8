"""Finds the names of an optimizer's parameters, which the optimizer does not know."""

from __future__ import annotations

import gc
import sys
from typing import Any, Iterable, Sequence

from .. import frames

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module")


def find(parameters: Sequence[Any], indices: Iterable[int]) -> dict[int, str]:
    """Finds each one's longest name in any module. This searches the heap, so it is rare."""
    kind = sys.modules["torch"].nn.Module
    # Not isinstance, which would run the code of any proxy object.
    modules = [m for m in gc.get_objects() if issubclass(type(m), kind) and "_modules" in vars(m)]
    children = {id(child) for module in modules for child in module._modules.values()}
    roots = (module for module in modules if id(module) not in children)
    named = [(name, id(each)) for root in roots for name, each in root.named_parameters()]
    longest = {key: name for name, key in sorted(named, key=lambda pair: len(pair[0]))}
    found = {}
    for index in indices:
        parts = longest.get(id(parameters[index]), "").split(".")
        name = ".".join(part for part in parts if part not in _WRAPPERS)
        found[index] = frames.text(name, 120) or f"parameter {index} of the optimizer"
    return found
