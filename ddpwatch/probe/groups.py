"""What is learnt of each process group when it is first seen, without keeping it alive."""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

from . import frames, torch_api

_NEVER_COMMUNICATE = ("fake", "undefined")
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


class Facts(NamedTuple):
    group: weakref.ref[Any]
    seen_at: float
    store: str
    timeout_s: float | None
    foreign: bool  # its list of members does not number our ranks
    reused: bool  # an earlier group had its name


class KnownGroups:
    def __init__(self) -> None:
        self.facts: dict[str, Facts] = {}  # by name, of the latest group that had it
        self.recorders: set[str] = set()
        self.unread: dict[str, str] = {}  # by backend: why its waits can't be seen

    def refresh(self, now: float) -> None:
        for name, group in torch_api.group_objects().items():
            known = self.facts.get(name)
            if known is None or known.group() is not group:
                self._note_backends(group)
                self.facts[name] = Facts(
                    weakref.ref(group),
                    now,
                    frames.text(torch_api.store_of(group)),
                    torch_api.group_timeout(group),
                    not torch_api.numbers_our_ranks(group),
                    known is not None,
                )

    def _note_backends(self, group: Any) -> None:
        size = next((f"{name}={os.environ[name]}" for name in _SIZES if os.environ.get(name)), "")
        for backend in torch_api.backends(group).difference(_NEVER_COMMUNICATE):
            if size.endswith("=0"):
                self.unread[backend] = f"{size} switches the Flight Recorder off"
            elif torch_api.has_recorder(group, backend):
                self.recorders.add(backend)
            elif backend not in ("gloo", "nccl") or torch_api.release() >= (2, 8):
                self.unread[backend] = f"this torch keeps no record of the backend {backend!r}"
