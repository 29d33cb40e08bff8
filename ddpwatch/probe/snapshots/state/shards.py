"""DTensors, as FSDP2 and tensor parallelism use them. Nothing here makes a collective."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import Any, Callable, Iterator

from ... import frames
from ..storage.parts import RescueError
from .models import torch

_FSDP_STATES = "torch.distributed._composable_state"


def _library() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, getattr(_library(), "DTensor", ()))


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def _gathered_groups() -> list[Any]:
    """Lists FSDP2's groups of parameters that are unsharded, as the root's are after evaluation."""
    registry = getattr(sys.modules.get(_FSDP_STATES), "_module_state_mapping", {})
    found = {}
    for entry in list(registry.values()):
        fields = frames.fields(entry() if isinstance(entry, weakref.ref) else entry)
        for group in fields.get("_fsdp_param_groups", [fields.get("_fsdp_param_group")]):
            if group is not None and not group.is_sharded:
                found[id(group)] = group
    return list(found.values())


@contextlib.contextmanager
def as_sharded() -> Iterator[None]:
    """Has FSDP2's modules show their shards, and leaves what they have gathered as it is.

    state_dict() would free that. A rank that took a snapshot would then gather it again, and hang
    if a peer had missed the snapshot.
    """
    with contextlib.ExitStack() as undo:
        for group in _gathered_groups():
            undo.callback(setattr, group, "_sharded_state", group._sharded_state)
            group._sharded_state = type(group._sharded_state).SHARDED
            for each in group.fsdp_params:
                shown = getattr(each._module_info.module, each._module_info.param_name)
                undo.callback(each._setattr_on_modules, shown)
                each._setattr_on_modules(each.sharded_param)
        yield


def _placement(placement: Any) -> list[Any]:
    if placement.is_replicate():
        return ["replicate"]
    if placement.is_partial():
        return ["partial", placement.reduce_op]
    if type(placement).__name__ == "_StridedShard":
        return ["strided", placement.dim, int(placement.split_factor)]
    return ["shard", placement.dim]


def _rebuilt(words: list[Any]) -> Any:
    kinds = _library().placement_types
    if words[0] == "strided":
        return kinds._StridedShard(words[1], split_factor=words[2])
    kind = {"replicate": kinds.Replicate, "partial": kinds.Partial, "shard": kinds.Shard}[words[0]]
    return kind(*words[1:])


class Layouts:
    """Describes how DTensors are laid out. It remembers each mesh, which is slow to read."""

    def __init__(self) -> None:
        self._meshes: dict[int, tuple[Any, dict[str, Any]]] = {}

    def of(self, tensor: Any) -> dict[str, Any]:
        mesh = tensor.device_mesh
        if id(mesh) not in self._meshes:
            facts = {
                "mesh": list(mesh.shape),
                "names": list(mesh.mesh_dim_names or ()),
                "coordinate": list(mesh.get_coordinate() or ()),
            }
            self._meshes[id(mesh)] = mesh, facts
        return {
            "shape": list(tensor.shape),
            "stride": list(tensor.stride()),
            "placements": [_placement(placement) for placement in tensor.placements],
            **self._meshes[id(mesh)][1],
        }


def _indices(layout: dict[str, Any]) -> list[Any]:
    """For each dimension, lists the indices of the whole tensor that the shard holds."""
    indices = [torch().arange(size, device="cpu") for size in layout["shape"]]
    for words, count, place in zip(layout["placements"], layout["mesh"], layout["coordinate"]):
        if words[0] == "partial":
            raise RescueError("a partial sum can't be loaded at another world size")
        if words[0] == "replicate":
            continue
        dimension = words[1]
        blocks = indices[dimension].chunk(words[2]) if words[0] == "strided" else None
        pieces = [block.chunk(count) for block in blocks or [indices[dimension]]]
        own = [each[place] for each in pieces if place < len(each)]
        indices[dimension] = torch().cat(own) if own else indices[dimension][:0]
    return indices


def _grid(layout: dict[str, Any]) -> Any:
    indices = _indices(layout)
    return torch().meshgrid(*indices, indexing="ij") if indices else ()


class Shard:
    """A saved DTensor. `others` gives every rank's shard of it, for another world size."""

    def __init__(self, data: Any, layout: dict[str, Any], others: Callable[[], list[Any]]) -> None:
        self.data = data
        self.layout = layout
        self._others = others
        self.shape = tuple(layout["shape"])

    def whole(self) -> Any:
        whole = torch().empty(self.shape, dtype=self.data.dtype, device="cpu")
        covered = torch().zeros(self.shape, dtype=torch().bool, device="cpu")
        for data, layout in self._others():
            if data.numel():
                whole[_grid(layout)] = data
                covered[_grid(layout)] = True
        if not covered.all():
            raise RescueError(f"the rescue's shards do not cover a tensor of shape {self.shape}")
        return whole


class Placer:
    """Turns saved shards into live tensors.

    An optimizer that has not stepped has no tensor to imitate, so it learns from the model's how
    each saved layout is laid out now.
    """

    def __init__(self) -> None:
        self._layouts = Layouts()
        self._like: dict[str, Any] = {}
        self._on_mesh: dict[str, Any] = {}

    def place(self, shard: Shard, live: Any = None) -> Any:
        saved = shard.layout
        key = repr([saved[name] for name in ("shape", "placements", "mesh", "names")])
        mesh_key = repr([saved[name] for name in ("mesh", "names", "coordinate")])
        if torch().is_tensor(live):
            self._like[key] = live
        live = self._like.get(key)
        if live is None:
            if (live := self._on_mesh.get(mesh_key)) is None:
                raise RescueError("a sharded tensor has no counterpart in the named models")
            return _from_local(shard.data, saved, live)
        if not is_sharded(live):
            return shard.whole().to(live.device)
        layout = self._layouts.of(live)
        if any(layout[name] != saved[name] for name in ("placements", "mesh", "coordinate")):
            return _from_local(shard.whole()[_grid(layout)], layout, live)
        self._on_mesh[mesh_key] = live
        return _from_local(shard.data, layout, live)


def _from_local(data: Any, layout: dict[str, Any], like: Any) -> Any:
    return _library().DTensor.from_local(
        data.to(local(like).device, copy=True),
        like.device_mesh,
        [_rebuilt(words) for words in layout["placements"]],
        run_check=False,
        shape=torch().Size(layout["shape"]),
        stride=tuple(layout["stride"]),
    )
