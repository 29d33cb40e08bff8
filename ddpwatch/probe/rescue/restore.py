"""`ddpwatch.resume`: the ranks agree on the best rescue that any of them has, and all load it."""

from __future__ import annotations

import io
from typing import Any

from . import models, rescue_file
from .models import RescueError, torch
from .rescue_file import RescueFile

CHUNK_BYTES = 64 << 20


def _mismatch(state: dict[str, Any], objects: dict[str, Any]) -> str | None:
    for name, thing in objects.items():
        if name not in state:
            return f"it has no `{name}`"
        if thing is models.model_in(objects):
            live = thing.state_dict()
            keys = models.plain_keys(thing, list(live))
            shapes = [
                [getattr(v, "shape", None) for v in each]
                for each in (live.values(), map(state[name].get, keys))
            ]
            if set(keys) != set(state[name]) or shapes[0] != shapes[1]:
                return "its model has other parameters"
        elif isinstance(thing, torch().optim.Optimizer):
            sizes = [
                [len(g["params"]) for g in gs]
                for gs in (thing.param_groups, state[name]["param_groups"])
            ]
            if sizes[0] != sizes[1]:
                return f"its `{name}` has other parameter groups"
    return None


def unfit(state: dict[str, Any], objects: dict[str, Any], path: str) -> str | None:
    reason = _mismatch(state, objects)
    return reason and f"{path} is neither loaded nor replaced, since {reason}; move it away"


def find(file: RescueFile, objects: dict[str, Any]) -> tuple[dict[str, Any] | None, str | None]:
    """This job's rescue on this node; or why the one that is there is not. Raises RescueError."""
    found = file.read()
    if found is None:
        return None, None
    state, comment = found
    reason = file.foreign(comment) or unfit(state, objects, file.path)
    return None if reason else state, reason


class Peers:
    """Collectives on plain tensors, since the object collectives unpickle what they receive."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._dist = dist = torch().distributed
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        modules = [o for o in objects.values() if isinstance(o, torch().nn.Module)]
        devices = [parameter.device for module in modules for parameter in module.parameters()]
        self._device = "cpu" if "gloo" in dist.get_backend_config() or not devices else devices[0]

    def maxima(self, *numbers: int) -> list[int]:
        tensor = torch().tensor(numbers, dtype=torch().int64, device=self._device)
        self._dist.all_reduce(tensor, self._dist.ReduceOp.MAX)
        return list(tensor.tolist())

    def broadcast(self, path: str, source: int) -> dict[str, Any]:
        data = io.BytesIO()
        if self.rank == source:
            with open(path, "rb") as file:
                data.write(file.read())
        (size,) = self.maxima(data.tell())
        data.write(bytes(size - data.tell()))
        whole = torch().frombuffer(data.getbuffer(), dtype=torch().uint8)
        for piece in whole.split(CHUNK_BYTES):
            moved = piece.to(self._device)
            self._dist.broadcast(moved, source)
            piece.copy_(moved)
        data.seek(0)
        return rescue_file.load(data, f"the rescue from rank {source}")


def agree(
    state: dict[str, Any] | None, error: str | None, path: str, objects: dict[str, Any]
) -> dict[str, Any] | None:
    """Every rank must call it. If one has an `error`, all raise, so that none is left waiting."""
    peers, own = Peers(objects), state["step"] if state else -1
    # The latest step wins, and then the lowest rank.
    claim = own * peers.size + peers.size - 1 - peers.rank
    best, least, failed = peers.maxima(claim, -own, peers.rank + 1 if error else 0)
    if failed:
        raise RescueError(error or f"rank {failed - 1} can't read its rescue; see its own error")
    step, source = best // peers.size, peers.size - 1 - best % peers.size
    return state if step == -least else peers.broadcast(path, source)


def apply(state: dict[str, Any], objects: dict[str, Any]) -> None:
    for name, thing in objects.items():
        if thing is models.model_in(objects):
            live = thing.state_dict()  # which carries the modules' versions
            for key, plain in zip(list(live), models.plain_keys(thing, list(live))):
                live[key] = state[name][plain]
            thing.load_state_dict(live)
        else:
            thing.load_state_dict(_owned(state[name]))


def _owned(value: Any) -> Any:
    """An optimizer keeps the tensors that it is given, and these are mapped from the file."""
    if type(value) in (dict, list, tuple):
        items = (
            {k: _owned(v) for k, v in value.items()} if type(value) is dict else map(_owned, value)
        )
        return type(value)(items)
    return value.clone() if torch().is_tensor(value) else value
