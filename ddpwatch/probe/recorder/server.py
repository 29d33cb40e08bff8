"""Lets the watchdog read the Flight Recorder while the training thread holds the GIL.

Compiled kernels are launched with the GIL held. Behind a hung collective the launch queue fills,
and the probe's thread can no longer run. torch's own worker server needs no GIL.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from .. import torch_api
from ..hooks.graphs import Graphs
from ..mailbox import Mailbox
from ..system import cgroups, libc, limits
from .reader import Recorder

SOCKET_SUFFIX = ".socket"
GROUPS_SUFFIX = ".groups"
MIN_SERVER_THREADS = 8
RANKS_ON_A_NODE = 16  # that are assumed to start a server under the same limit


def _has_room() -> bool:
    """Says whether no limit is near. The server needs a thread for each core, or it aborts."""
    needed = 2 * RANKS_ON_A_NODE * max(MIN_SERVER_THREADS, os.cpu_count() or 0)
    running = int(cgroups.read("/proc/loadavg").partition("/")[2].split()[0])
    room = [limit - running for limit in [limits.processes()] if limit is not None]
    for folder in cgroups.folders(os.getpid(), "pids"):
        limit, used = (cgroups.read(folder / f"pids.{name}").strip() for name in ("max", "current"))
        if limit.isdecimal() and used.isdecimal():
            room.append(int(limit) - int(used))
    return limits.address_space() is None and min(room, default=needed) >= needed


class RecorderServer:
    """Beside the server's socket lies a file that describes the groups, which torch does not.

    While that file is missing, the watchdog asks nothing. Call `refresh` under the probe's lock.
    """

    def __init__(self, mailbox: Mailbox, recorder: Recorder, graphs: Graphs) -> None:
        self._mailbox = mailbox
        self._recorder = recorder
        self._graphs = graphs
        self._serves: bool | None = None  # None until it has been tried
        self._described: object = None

    def refresh(self) -> None:
        known = self._recorder.known
        if self._serves is None and known.recorders - {"gloo"}:  # gloo waits without the GIL
            self._serves = False
            self._serves = _has_room() and self._start()
        state = self._serves and (dict(known.by_name), self._graphs.captures)
        if state and state != self._described:
            with self._graphs.lock:
                if not self._graphs.capturing:
                    self._mailbox.send(self._describe(), GROUPS_SUFFIX)
                    self._described = state

    def withdraw(self) -> None:
        """Is called before a graph's capture, which a dump would spoil, and before a new world."""
        if self._described:
            self._described = None
            with contextlib.suppress(OSError):
                os.unlink(self._mailbox.path(GROUPS_SUFFIX))

    def _start(self) -> bool:
        folder, name = os.path.split(self._mailbox.path(SOCKET_SUFFIX))
        descriptor = os.open(folder, os.O_PATH)  # a socket's path has at most 107 bytes
        try:
            with contextlib.suppress(FileNotFoundError):  # left from before an exec
                os.unlink(name, dir_fd=descriptor)
            with libc.signals_kept():
                serves = torch_api.serve_recorders(f"/proc/self/fd/{descriptor}/{name}")
            if serves:
                os.chmod(name, 0o660, dir_fd=descriptor)
            return serves
        finally:
            os.close(descriptor)

    def _describe(self) -> dict[str, Any]:
        known = self._recorder.known
        return {
            "recorders": {name: torch_api.is_hooked(name) for name in known.recorders},
            "groups": [
                {**self._recorder.identify(name, *group), "reused": self._recorder.is_reused(name)}
                for name, group in torch_api.groups().items()
            ],
            "began_ns": self._recorder.world_began_ns,
            "captures": self._graphs.captures,
        }
