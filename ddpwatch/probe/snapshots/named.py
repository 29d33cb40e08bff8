"""What `resumable` and `resume` have in common: the named objects, and the optimizers' updates."""

from __future__ import annotations

import weakref
from typing import Any

from ..hooks import loaders
from .host import Host
from .identity import Identity
from .peers import world_size
from .session import Declined
from .state import generators, models, objects, shards
from .state.encoding import Encoder
from .state.objects import Restorer
from .state.training import Trainables
from .storage.parts import RescueError
from .storage.writer import SMALL_BYTES

SMALL_TENSORS = 200


def merged(saved: dict[str, Any]) -> dict[str, Any]:
    """Joins the objects of all levels of a snapshot."""
    return {name: state for level in saved["objects"] for name, state in level.items()}


def identify(host: Host, call: dict[str, Any], named: dict[str, Any]) -> Identity:
    trainables = Trainables(named.values())
    layout = [sorted(named), trainables.layout()]
    restart_args = list(host.settings.get("restart_args", []))
    return Identity(call, layout, trainables.settings(), world_size(), restart_args)


def refusal_of(host: Host, named: dict[str, Any]) -> str | None:
    """Returns the reason if these objects can't be served, as far as that shows before a step."""
    try:
        for name, thing in named.items():
            for member in objects.members(thing):
                models.check_served(name, member)
        devices = {shards.local(p).device for p in Trainables(named.values()).parameters}
        devices = {device for device in devices if device.type not in ("cpu", "meta")}
        if devices and not host.settings.get("cuda", True):
            return "the model is on a GPU, and --rescue-cuda is off"
        host.devices |= devices
    except RescueError as error:
        return str(error)
    return None


def is_small(named: dict[str, Any]) -> bool:
    """Says whether a snapshot takes only milliseconds, so that the first one need not wait."""
    found = [member for thing in named.values() for member in objects.members(thing)]
    trainables = Trainables(found)
    tensors = [*trainables.parameters, *(b for m in trainables.modules for b in m.buffers())]
    tensors += [each for thing in named.values() for each in _tensors_in(thing)]
    lazy = models.torch().nn.parameter.is_lazy
    size = sum(0 if lazy(each) else each.numel() * each.element_size() for each in tensors)
    is_known = bool(trainables.modules) or not trainables.has_other_objects
    return is_known and len(tensors) <= SMALL_TENSORS and size <= SMALL_BYTES


def _tensors_in(thing: Any) -> list[Any]:
    if isinstance(thing, (dict, list)):
        values = thing.values() if isinstance(thing, dict) else thing
        return [tensor for value in values for tensor in _tensors_in(value)]
    return [thing] if models.torch().is_tensor(thing) else []


def check_finite(trainables: Trainables) -> None:
    if not trainables.are_finite():
        raise Declined("a parameter is not finite; the last snapshot is kept")


def unnamed(optimizers: list[Any], trainables: Trainables, encoder: Encoder) -> list[Any]:
    """Lists those of these optimizers whose state is not in the snapshot.

    A named object's own state_dict() may include an optimizer's, so those are counted too.
    """
    named = {id(each) for one in trainables.optimizers for each in models.wrapped_optimizers(one)}
    hidden = max(0, encoder.keys["param_groups"] - len(trainables.optimizers))
    others = [each for each in optimizers if named.isdisjoint(_ids(each))]
    return others[hidden * trainables.has_other_objects :]


def _ids(optimizer: Any) -> list[int]:
    return list(map(id, models.wrapped_optimizers(optimizer)))


class Surroundings:
    """The state that is restored without being named: global generators, and loaders."""

    def __init__(self, iterables: list[Any] | None = None) -> None:
        """It follows the loaders among `iterables`, or else all that exist by now."""
        chosen = [each for iterable in iterables or () for each in loaders.behind(iterable)]
        self._loaders = loaders.in_use() if iterables is None else chosen

    def state(self, iterable: object = None) -> dict[str, Any]:
        return {
            "generators": generators.global_states(),
            "loaders": list(map(generators.loader_state, self._loaders)),
            "own": list(map(generators.loader_state, loaders.behind(iterable))),
        }

    def restore(self, saved: dict[str, Any], restorer: Restorer, iterable: object = None) -> None:
        state = restorer.owned(saved)
        # A restart that skips the earlier folds lacks the loaders that they have left behind, so
        # the two lists are paired from their newest ends.
        known = list(zip(reversed(self._loaders), reversed(state["loaders"])))
        pairs = [
            *reversed(known),
            *zip(loaders.behind(iterable), state["own"]),
        ]
        for record, loader_state in pairs:
            generators.restore_loader(record, loader_state)
        generators.restore_globals(state["generators"])


class WeakList:
    """Holds objects weakly, by identity, each with a value."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def setdefault(self, thing: Any, value: Any) -> Any:
        key = id(thing)
        entries = self._entries
        if key not in entries:
            entries[key] = weakref.ref(thing, lambda _: entries.pop(key, None)), value
        return entries[key][1]

    def __contains__(self, identity: int) -> bool:
        return identity in self._entries

    def items(self) -> list[tuple[Any, Any]]:
        pairs = ((reference(), value) for reference, value in list(self._entries.values()))
        return [(thing, value) for thing, value in pairs if thing is not None]


def note_loaded(host: Host, path: str, step: int, absent: set[str]) -> None:
    """`absent` has the names that the rescue lacks, as after an edit of the script."""
    host.note("loaded", path, step)
    if absent:
        names = ", ".join(f"`{name}`" for name in sorted(absent))
        host.note("inexact", path, step, f"the rescue has no {names}, which starts afresh")
