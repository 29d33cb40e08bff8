"""Reads the state of the objects that a script has named, and puts it back in place."""

from __future__ import annotations

import collections
import sys
from typing import Any, Sequence

from ..storage.parts import RescueError
from . import aliases, generators, models, shards
from .encoding import LARGE_BYTES, SCALARS, Inner, Learnt, SavedTensor
from .models import is_a, is_module, is_optimizer, torch

_SEQUENCES = (list, tuple, collections.deque)
_CONTAINERS = (dict, *_SEQUENCES)


def has_state(thing: object) -> bool:
    stateful = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
    return stateful or generators.is_generator(thing)


def is_loader(thing: Any) -> bool:
    return isinstance(thing, torch().utils.data.DataLoader)


def belongs_to_rank(thing: Any) -> bool:
    """Generators and loaders hold a place in one rank's stream."""
    is_stream = has_state(thing) and hasattr(thing, "__iter__") and not is_module(thing)
    return is_stream or generators.is_generator(thing)


def members(thing: Any) -> list[Any]:
    """Lists the objects with state that this is, or that this dict or list holds."""
    if has_state(thing):
        return [thing]
    values = thing.values() if isinstance(thing, dict) else thing
    if not isinstance(thing, _CONTAINERS) or SCALARS.issuperset(map(type, values)):
        return []
    return [member for value in values for member in members(value)]


def state_of(thing: Any) -> Any:
    """Its tensors are the live ones."""
    with shards.as_sharded():
        return _state_of(thing)


def _state_of(thing: Any) -> Any:
    if not has_state(thing):
        return _plain(thing)
    if is_module(thing):
        return _module_state(models.unwrap(thing))
    if is_a(thing, "ZeroRedundancyOptimizer"):  # its own state_dict() needs a collective
        return {**state_of(thing.optim), "all_groups": _settings(thing)}
    if is_a(thing, "StatefulDataLoader") and getattr(thing._iterator, "_finished", True):
        return None  # Between epochs, state_dict() would start one. Its generators are kept anyway.
    if not hasattr(thing, "state_dict"):
        return generators.state_of(thing)
    state = thing.state_dict()
    if is_optimizer(thing) and "state" in state:
        return {**state, "state": Learnt(state["state"])}
    return state


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _plain(value: Any) -> Any:
    if type(value) in SCALARS or not members(value):
        return value
    if has_state(value):
        return Inner(_state_of(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value]


def _module_state(module: Any) -> dict[str, Any]:
    state = module.state_dict()
    parameters = dict(module.named_parameters(remove_duplicate=False))
    values = [
        Learnt(value, not parameters[key].requires_grad) if key in parameters else value
        for key, value in state.items()
    ]
    return dict(zip(models.plain_keys(module, list(state)), values))


class _Heavy(Exception):
    pass


def light_copies(objects: dict[str, Any]) -> dict[str, Any]:
    """Copies the state of generators, plain values and iterables, but of nothing large."""
    copies = {}
    for name, thing in objects.items():
        iterable = hasattr(thing, "__iter__") and not (is_module(thing) or is_loader(thing))
        if iterable or generators.is_generator(thing):
            try:
                copies[name] = copied(state_of(thing), LARGE_BYTES)
            except _Heavy:
                continue
    return copies


def copied(value: Any, most_bytes: int = sys.maxsize) -> Any:
    if type(value) in SCALARS:
        return value
    if type(value) is Learnt:
        raise _Heavy
    if type(value) is Inner:
        return Inner(copied(value.state, most_bytes))
    if isinstance(value, dict):
        result = value.copy()
        for key, item in value.items():
            result[key] = copied(item, most_bytes)
        return result
    if isinstance(value, _CONTAINERS):
        simple = SCALARS.issuperset(map(type, value))
        return _like(value, value if simple else [copied(item, most_bytes) for item in value])
    if torch().is_tensor(value):
        if value.numel() * value.element_size() > most_bytes:
            raise _Heavy
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def _like(container: Any, items: Any) -> Any:
    if isinstance(container, collections.deque):
        return collections.deque(items, container.maxlen)
    return tuple(items) if isinstance(container, tuple) else list(items)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, _CONTAINERS) and isinstance(other, _CONTAINERS):
        return len(one) == len(other) and all(map(_same, one, other))
    if hasattr(one, "tolist") and hasattr(other, "tolist"):
        return bool(one.tolist() == other.tolist())
    return type(one) is type(other) and bool(one == other)


class Restorer:
    """Loads saved state into live objects.

    Load the modules first, so that it learns where sharded tensors belong, and which device here
    stands for each saved one.
    """

    def __init__(self) -> None:
        self._placer = shards.Placer()
        self._devices: dict[str, Any] = {"cpu": torch().device("cpu")}
        self._written: set[int] = set()

    def restore_all(
        self, objects: dict[str, Any], states: dict[str, Any], replaced: Sequence[str] = ()
    ) -> None:
        """`replaced` are the slots whose live tensors must not be written. See aliases.py."""
        live = aliases.slots(objects) if replaced else {}
        self._written = {_address(live[path]) for path in replaced if path in live}
        for name in sorted(filter(states.__contains__, objects), key=lambda n: _turn(objects[n])):
            try:
                self.restore(objects[name], states[name])
            except (RuntimeError, ValueError, KeyError, TypeError, IndexError) as error:
                raise RescueError(f"the rescue's `{name}` does not fit: {error}") from error

    def restore(self, thing: Any, state: Any) -> None:
        if not has_state(thing):
            self._written.discard(id(thing))
            self._merge(thing, state)
        elif is_module(thing):
            self._restore_module(models.unwrap(thing), state)
        elif is_a(thing, "ZeroRedundancyOptimizer"):
            self._restore_optimizer(thing.optim, self.owned(state))
            for group, settings in zip(thing.param_groups, self.owned(state["all_groups"])):
                group.update(settings)
        elif is_optimizer(thing):
            self._restore_optimizer(thing, self.owned(state))
        elif not hasattr(thing, "state_dict"):
            generators.restore(thing, self.owned(state))
        elif not hasattr(thing, "__iter__"):
            thing.load_state_dict(self.owned(state))
        # A loader that has been replayed to this place would take the state for its next epoch.
        elif state is not None and not _same(state := self.owned(state), state_of(thing)):
            thing.load_state_dict(state)

    def owned(self, value: Any, live: Any = None) -> Any:
        """Returns the value with new tensors, which are on their devices."""
        if type(value) is SavedTensor:
            return value.data.to(self._device(value, live), copy=True)
        if type(value) is shards.Shard:
            return self._placer.place(value, live)
        if type(value) is Inner:
            raise RescueError("it holds an object that the script has not made by this point")
        if isinstance(value, dict):
            return type(value)({key: self.owned(item) for key, item in value.items()})
        if isinstance(value, _CONTAINERS):
            return _like(value, map(self.owned, value))
        return copied(value)

    def _device(self, saved: SavedTensor, live: Any) -> Any:
        if torch().is_tensor(live):
            self._devices.setdefault(saved.device, live.device)
            return live.device
        return self._devices.get(saved.device, saved.device)

    def _restore_module(self, module: Any, state: dict[str, Any]) -> None:
        live = module.state_dict()  # which also carries the versions of the modules
        keys = dict(zip(models.plain_keys(module, list(live)), live))
        before = dict(live)
        live.clear()
        for plain, value in state.items():
            key = keys.get(plain, plain)
            tensor = before.get(key)
            if (
                type(value) is SavedTensor
                and torch().is_tensor(tensor)
                and not shards.is_sharded(tensor)
            ):
                self._device(value, tensor)
                live[key] = value.data  # the module copies it
            else:
                live[key] = self.owned(value, tensor)
        module.load_state_dict(live)
        tensors = (each for each in before.values() if torch().is_tensor(each))
        dense = (
            each for each in tensors if not (each.is_sparse or torch().nn.parameter.is_lazy(each))
        )
        self._written.update(shards.local(each).data_ptr() for each in dense)

    def _restore_optimizer(self, optimizer: Any, state: dict[str, Any]) -> None:
        optimizer.load_state_dict(state)
        # torch casts the state to each parameter's type, which would round float32 moments.
        numbers = (number for group in state.get("param_groups", ()) for number in group["params"])
        for number, parameter in zip(numbers, models.trained_by(optimizer)):
            loaded = optimizer.state.get(parameter, {})
            for key, saved in state.get("state", {}).get(number, {}).items():
                cast = loaded.get(key)
                if (
                    torch().is_tensor(saved)
                    and torch().is_tensor(cast)
                    and cast.dtype != saved.dtype
                ):
                    loaded[key] = saved.to(cast.device)

    def _merge(self, live: Any, saved: Any) -> Any:
        """Returns what should stand in the place of `live`, which is `live` wherever it can be."""
        if type(saved) is Inner and has_state(live):
            self.restore(live, saved.state)
            return live
        if type(saved) in (SavedTensor, shards.Shard) or type(saved).__name__ == "ndarray":
            return self._merge_tensor(live, saved)
        if isinstance(live, _CONTAINERS) and not members(live) and not self._claim(id(live)):
            return self.owned(saved)
        if isinstance(live, dict) and isinstance(saved, dict):
            merged = {key: self._merge(live.get(key), item) for key, item in saved.items()}
            live.clear()
            for key, item in merged.items():
                live[key] = item
            return live
        if not isinstance(live, _SEQUENCES) or not isinstance(saved, _SEQUENCES):
            return self.owned(saved)
        items = [self._merge(one, item) for one, item in zip(live, saved)]
        items += map(self.owned, list(saved)[len(items) :])
        if isinstance(live, tuple):
            return getattr(live, "_make", tuple)(items)
        live.clear()
        live.extend(items)
        return live

    def _merge_tensor(self, live: Any, saved: Any) -> Any:
        is_dense = type(saved) is SavedTensor and not saved.data.is_sparse
        if is_dense and self._takes(live, saved.data):  # with no second copy in memory
            with torch().no_grad():
                return live.copy_(saved.data)
        value = self.owned(saved, live)
        if self._takes(live, value):
            if not torch().is_tensor(live):
                live[...] = value
                return live
            with torch().no_grad():
                return live.copy_(value)
        is_alias = torch().is_tensor(live) and self._fits(live, value)
        return live if is_alias and shards.local(live).equal(shards.local(value)) else value

    @staticmethod
    def _fits(live: Any, value: Any) -> bool:
        kinds = (type(value), torch().nn.Parameter) if torch().is_tensor(value) else type(value)
        is_alike = isinstance(live, kinds) and shards.is_sharded(live) == shards.is_sharded(value)
        is_dense = not getattr(live, "is_sparse", False) and not getattr(value, "is_sparse", False)
        return is_alike and is_dense and (live.shape, live.dtype) == (value.shape, value.dtype)

    def _takes(self, live: Any, value: Any) -> bool:
        """Says whether the value can be written into the live tensor or array."""
        if not self._fits(live, value):
            return False
        if not torch().is_tensor(live):
            return bool(live.flags.writeable) and self._claim(id(live))
        return live.is_leaf and 0 not in live.stride() and self._claim(_address(live))

    def _claim(self, address: int) -> bool:
        """Lets only the first of several places that share a tensor or list be written in place.

        Such sharing comes from `[torch.zeros(1)] * 3`, or from `best = model.state_dict()`.
        """
        is_first = address not in self._written
        self._written.add(address)
        return is_first


def _address(value: Any) -> int:
    is_dense = torch().is_tensor(value) and not value.is_sparse
    return int(shards.local(value).data_ptr()) if is_dense else id(value)


def _turn(thing: Any) -> int:
    """Modules are restored first, then optimizers, and then the rest."""
    return 0 if any(map(is_module, members(thing))) else 1 if is_optimizer(thing) else 2
