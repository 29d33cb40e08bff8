"""What is learnt of each process group when it is first seen, without keeping it alive."""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

from .. import frames, torch_api

_NEVER_COMMUNICATE = ("fake", "undefined")
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


class GroupInfo(NamedTuple):
    group: weakref.ref[Any]
    seen_at: float
    store: str
    timeout_s: float | None
    foreign: bool  # its members are numbered by another world's ranks
    reused: bool  # an earlier group had its name


class KnownGroups:
    def __init__(self) -> None:
        self.by_name: dict[str, GroupInfo] = {}  # the latest group that had each name
        self.recorders: set[str] = set()
        self.unread: dict[str, str] = {}  # by backend: why its waits can't be seen

    def refresh(self, now: float) -> None:
        for name, group in torch_api.group_objects().items():
            known = self.by_name.get(name)
            if known is not None and known.group() is group:
                continue
            self._note_backends(group)
            store = frames.text(torch_api.store_of(group))
            reused = known is not None
            timeout = torch_api.group_timeout(group)
            foreign = torch_api.is_foreign(group)
            self.by_name[name] = GroupInfo(weakref.ref(group), now, store, timeout, foreign, reused)

    def _note_backends(self, group: Any) -> None:
        sizes = (f"{name}={os.environ[name]}" for name in _SIZE_VARIABLES if os.environ.get(name))
        size = next(sizes, "")
        for backend in torch_api.backends(group).difference(_NEVER_COMMUNICATE):
            if size.endswith("=0"):
                self.unread[backend] = f"{size} switches the Flight Recorder off"
            elif torch_api.has_recorder(group, backend):
                self.recorders.add(backend)
            elif backend not in ("gloo", "nccl") or torch_api.release() >= (2, 8):
                self.unread[backend] = f"this torch keeps no record of the backend {backend!r}"
