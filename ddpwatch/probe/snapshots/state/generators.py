"""Random generators, and what else decides the order of a loader's next epoch."""

from __future__ import annotations

import random
import sys
from typing import Any

from ...hooks.loaders import Loader
from .models import torch

_ACCELERATORS = ("cuda", "xpu")
# The methods of torch's and NumPy's older generators, and of Python's.
_ACCESSORS = (("get_state", "set_state"), ("getstate", "setstate"))


def is_generator(thing: object) -> bool:
    pairs = (hasattr(thing, read) and hasattr(thing, write) for read, write in _ACCESSORS)
    return hasattr(thing, "bit_generator") or any(pairs)


def state_of(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.get_state() if hasattr(generator, "get_state") else generator.getstate()


def restore(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.setstate(state)


def global_states() -> dict[str, Any]:
    """Reading a device's generator opens no context on that device."""
    states = {"python": random.getstate(), "torch": torch().get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    for name in _ACCELERATORS:
        library = getattr(torch(), name, None)
        if library and library.is_initialized():
            states[name] = [generator.get_state() for generator in library.default_generators]
    return states


def restore_globals(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    torch().set_rng_state(states["torch"])
    if "numpy" in states and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(states["numpy"])
    for name in _ACCELERATORS:
        library = getattr(torch(), name) if name in states else None
        for index, state in enumerate(states[name][: library.device_count()] if library else ()):
            library.set_rng_state(state, index)  # type: ignore[union-attr]


def _generators_of(loader: Any) -> list[Any]:
    holders = [loader]
    for holder in holders:
        inner = (getattr(holder, name, None) for name in ("sampler", "batch_sampler"))
        holders += [each for each in inner if each is not None and len(holders) < 16]
    found = (getattr(holder, "generator", None) for holder in holders)
    return list({id(each): each for each in found if isinstance(each, torch().Generator)}.values())


def loader_state(record: Loader) -> dict[str, Any] | None:
    if (loader := record.loader()) is None:
        return None
    return {
        "generators": [generator.get_state() for generator in _generators_of(loader)],
        "has_workers": loader.persistent_workers and loader._iterator is not None,
        "epoch": getattr(record.wrapper(), "iteration", None),
    }


def restore_loader(record: Loader, state: dict[str, Any] | None) -> None:
    """Call it before the global generators are restored, since it may draw from them."""
    if state is None or (loader := record.loader()) is None:
        return
    if state["has_workers"] and loader.persistent_workers and loader._iterator is None:
        iter(loader)  # Only the first epoch of persistent workers draws a seed for them.
    elif not state["has_workers"] and loader.persistent_workers:
        loader._iterator = None
    for generator, saved in zip(_generators_of(loader), state["generators"]):
        generator.set_state(saved)
    if state["epoch"] is not None and (wrapper := record.wrapper()) is not None:
        wrapper.iteration = state["epoch"]
