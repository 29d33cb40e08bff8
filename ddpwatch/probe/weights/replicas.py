"""Which of an optimizer's parameters DDP keeps equal on which ranks."""

from __future__ import annotations

import sys
import weakref
import zlib
from typing import Any, Sequence

from .. import frames, interruptions, torch_api
from ..recorder.reader import spans
from . import names, reading

# torch's own hooks that give every rank the same gradient. Any other may differ by design.
_AVERAGING_HOOKS = (".default_hooks", ".powerSGD_hook", ".quantization_hooks")


class Wrappers:
    """The live DDP modules, each with the ids of the parameters that it averages."""

    def __init__(self) -> None:
        self.averaged: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self.made = 0

    def note(self, wrapper: Any, parameters: Sequence[Any]) -> None:
        self.averaged[wrapper] = set(map(id, parameters))
        self.made += 1

    def replicas_of(self, parameters: Sequence[Any]) -> Replicas | None:
        found: Replicas | None = None
        indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        for wrapper, averaged in list(self.averaged.items()):
            named = {indices[i]: name for i, name in _names(wrapper).items() if i in indices}
            members = (
                sys.modules["torch.distributed"].get_process_group_ranks(wrapper.process_group)
                if named
                else []
            )
            if len(members) > 1 and (found is None or found.members == spans(members)):
                found = found or Replicas(wrapper, spans(members))
                found.wrappers.append(weakref.ref(wrapper))
                found.names.update(named)
                found.late |= {index for index in named if id(parameters[index]) not in averaged}
        if found:
            wrapped = {id(each) for wrapper in self.averaged for each in wrapper.parameters()}
            outside = [i for i, p in enumerate(parameters) if id(p) not in wrapped and _is_plain(p)]
            found.outside = names.find(parameters, outside) if outside else {}
            found.identify(parameters)
        return found


def _is_plain(parameter: Any) -> bool:
    """Returns False for a shard, and for a parameter that is marked as each rank's own."""
    return reading.local(parameter) is parameter and not getattr(parameter, "_ddp_ignored", False)


def _names(wrapper: Any) -> dict[int, str]:
    """Lists by id the parameters that DDP was not told to ignore, under any of their names."""
    named = list(wrapper.module.named_parameters(remove_duplicate=False))
    ignored = {
        id(parameter)
        for name, parameter in named
        if name in wrapper.parameters_to_ignore or not _is_plain(parameter)
    }
    return {
        id(parameter): frames.text(name.replace("_orig_mod.", ""), 120)
        for name, parameter in reversed(named)
        if id(parameter) not in ignored
    }


class Replicas:
    """Keeps neither a model nor a process group alive."""

    def __init__(self, wrapper: Any, members: list[list[int]]) -> None:
        self.members = members
        self._store = torch_api.store_of(wrapper.process_group)
        self.wrappers: list[weakref.ref[Any]] = []
        self.names: dict[int, str] = {}  # by the parameter's index in the optimizer
        self.late: set[int] = set()  # frozen or absent when DDP was made
        self.outside: dict[int, str] = {}  # the optimizer's parameters that are in no DDP module
        self.signature = self.outside_signature = 0

    def identify(self, parameters: Sequence[Any]) -> None:
        listed = [(i, name, str(parameters[i].shape)) for i, name in sorted(self.names.items())]
        identity = (self._store, self.members, listed, len(parameters))
        self.signature = zlib.crc32(repr(identity).encode())
        shapes = [(index, str(parameters[index].shape)) for index in sorted(self.outside)]
        self.outside_signature = zlib.crc32(repr(shapes).encode())

    def _live(self) -> list[Any]:
        return [wrapper for reference in self.wrappers if (wrapper := reference()) is not None]

    def must_be_equal(self) -> bool:
        """Returns False after join(), or with a hook that may leave gradients apart."""
        live = self._live()
        hooks = [hook for wrapper in live for hook, _ in getattr(wrapper, "_comm_hooks", ())]
        modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
        return (
            len(live) == len(self.wrappers)
            and not any(wrapper._join_config.enable for wrapper in live)
            and all(module.endswith(_AVERAGING_HOOKS) for module in modules)
        )

    def unsynced(self) -> str | None:
        """Says why DDP has not averaged this step's gradients, as far as its own state shows."""
        for wrapper in self._live():
            if not getattr(wrapper, "_lazy_init_ran", True):
                return "bypass"
            if not (wrapper.require_backward_grad_sync and wrapper.require_forward_param_sync):
                return "no_sync"
        return None

    def sequence(self) -> int | None:
        """Returns how many collectives this rank has issued in DDP's group."""
        wrapper: Any = self.wrappers[0]()
        try:
            return int(wrapper.process_group._get_sequence_number_for_group())
        except Exception as error:  # not every backend counts them, and the wrapper may be gone
            interruptions.pass_on(error)
            return None
