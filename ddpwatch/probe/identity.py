"""What a process can tell of its own place in the job."""

from __future__ import annotations

import os
import weakref
from typing import Any

from . import frames, torch_api

ENVIRONMENT = (
    "NCCL_",
    "CUDA_",
    "CUDNN_",
    "CUBLAS_",
    "TORCH_",
    "PYTORCH_",
    "GLOO_",
    "OMP_",
    "FI_",
    "UCX_",
)
PLACE = (  # where this node stands in the job, for a watchdog that was not told
    "MASTER_ADDR",
    "MASTER_PORT",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "NODE_RANK",
    "NNODES",
    "WORLD_SIZE",
)
NUMBERS = {"env_rank": "RANK", "env_local_rank": "LOCAL_RANK", "store_port": "MASTER_PORT"}


class RankIdentity:
    def __init__(self, main: int, forked: bool, torchrun: bool) -> None:
        self._main, self._forked, self._torchrun = main, forked, torchrun
        inherited = torch_api.default_group()
        self._last = None if inherited is None else weakref.ref(inherited)
        self.inherited_group = inherited is not None
        self.distributed = False  # it has a default group of its own
        self.claim: dict[str, int | None] = {}
        self._store = ""

    def refresh(self) -> None:
        group = torch_api.default_group()
        if group is None:
            self.distributed = False
            if torch_api.imported() and "rank" not in self.claim and not self.inherited_group:
                self.claim = self._hints()
        elif self._last is None or self._last() is not group:
            rank, world = torch_api.rank_and_size()
            self.claim = {**self._hints(), "rank": rank, "world": world}
            self._store = frames.text(torch_api.store_of(group))
            self._last, self.distributed = weakref.ref(group), True

    def _hints(self) -> dict[str, int | None]:
        found = torch_api.rank_in_frames(frames.walk(frames.current().get(self._main)))
        return {**self.claim, **{name: n for name, n in found.items() if n is not None}}

    def describe(self) -> dict[str, Any]:
        values = {name: os.environ.get(variable, "") for name, variable in NUMBERS.items()}
        numbers = {name: int(value) for name, value in values.items() if value.isdecimal()}
        if self._torchrun and not self._forked:  # where it has RANK, that numbers its node
            numbers = {}
        return {
            **numbers,
            **self.claim,
            "store": self._store,
            "place": {name: frames.text(os.environ[name]) for name in PLACE if name in os.environ},
            "torch": torch_api.imported(),
            "forked": self._forked,
        }


def environment() -> dict[str, str]:
    return {
        frames.text(k): frames.text(v)
        for k, v in dict(os.environ).items()
        if k.startswith(ENVIRONMENT)
    }
