"""What a process can tell of its own rank, world size and store."""

from __future__ import annotations

import os
import re
import sys
import weakref
from typing import Any

from . import frames, torch_api
from .protocol import Report
from .stacks import init_args
from .system import tasks

_REPORTED_PREFIX = re.compile(r"(NCCL|CUDA|CUDNN|CUBLAS|TORCH|PYTORCH|GLOO|OMP|FI|UCX)_")
_STORE_ADDRESS = ("MASTER_ADDR", "MASTER_PORT")
# From these, a watchdog that did not launch the job learns which node this is.
_TOPOLOGY = (*_STORE_ADDRESS, "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK", "NNODES", "WORLD_SIZE")
_RAY_DRIVER = 0  # ray.SCRIPT_MODE


class RankIdentity:
    """The rank that this process claims. Refreshed from any thread; keeps no group alive."""

    def __init__(self, main: int, forked: bool, torchrun: bool) -> None:
        self._main = main
        self._forked = forked
        self._torchrun = torchrun
        # A group that is there when watch() starts the probe is the process's own.
        inherited = torch_api.default_group() if forked else None
        self._last_group = None if inherited is None else weakref.ref(inherited)
        self.inherited_group = inherited is not None
        self.distributed = False  # it has a default group of its own
        self.claim: dict[str, int | None] = {}
        self._store = ""
        self._task = tasks.find(os.environ)
        self._address: dict[str, str] = {}  # of a task's store, under the variables' names
        self._joining = ""  # tells apart the stores at which processes wait for their first group

    def refresh(self) -> None:
        group = torch_api.default_group()
        if group is None:
            self.distributed = False
            if torch_api.imported() and self._last_group is None:
                self.claim = self._claim_from_stack()
        elif self._last_group is None or self._last_group() is not group:
            rank, world = torch_api.rank_and_size()
            self.claim = {**self._claim_from_stack(), "rank": rank, "world": world}
            self._store = frames.text(torch_api.store_of(group))
            self._address = _address_of(group) if self._task else {}
            self._last_group = weakref.ref(group)
            self.distributed = True

    def _claim_from_stack(self) -> dict[str, int | None]:
        stack = list(frames.walk(frames.current().get(self._main)))
        found = torch_api.rank_in_frames(stack)
        self._joining = init_args.store_key(stack) if "rank" in found else ""
        return {**self.claim, **{name: n for name, n in found.items() if n is not None}}

    def describe(self) -> Report:
        is_agent = self._torchrun and not self._forked  # there, RANK is the node's rank
        place = {k: frames.text(os.environ[k]) for k in _TOPOLOGY if k in os.environ}
        return {
            "env_rank": None if is_agent else _number("RANK"),
            "env_local_rank": None if is_agent else _number("LOCAL_RANK"),
            "store_port": None if is_agent else _number("MASTER_PORT"),
            "rank": self.claim.get("rank"),
            "world": self.claim.get("world"),
            "spawn_index": self.claim.get("spawn_index"),
            "store": self._store,
            "joining": "" if self._last_group else self._joining,
            "place": place if "MASTER_ADDR" in place else {**place, **self._address},
            "task": self._task.number if self._task else None,
            "joined_ray": _joined_ray(),
            "torch": torch_api.imported(),
            "forked": self._forked,
        }


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def _address_of(group: Any) -> dict[str, str]:
    found = torch_api.store_address(torch_api.group_store(group))
    values = found.get("host"), found.get("port")
    return dict(zip(_STORE_ADDRESS, map(str, values))) if all(values) else {}


def _joined_ray() -> bool:
    """Says whether this is the driver of a job on a Ray cluster that it did not start."""

    def variable(module: str, name: str) -> object:
        return getattr(sys.modules.get(f"ray._private.{module}"), "__dict__", {}).get(name)

    worker = frames.fields(variable("worker", "global_worker"))
    if worker.get("mode") == _RAY_DRIVER:
        return frames.fields(worker.get("node")).get("head") is False
    return variable("client_mode_hook", "is_client_mode_enabled") is True


def environment() -> dict[str, str]:
    variables = dict(os.environ).items()
    return {frames.text(k): frames.text(v) for k, v in variables if _REPORTED_PREFIX.match(k)}
