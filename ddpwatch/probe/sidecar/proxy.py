"""What the launcher's probe does for a sidecar that can't see or signal the trainer's processes."""

from __future__ import annotations

import contextlib
import os
import signal
from _thread import start_new_thread
from time import monotonic, sleep
from typing import Any, Iterable

from .. import frames
from ..files import real_open
from ..protocol import Request
from ..system import libc, open_files

MAX_GRACE_S = 330.0  # longer than any grace that a sidecar gives
QUICK_EXIT_S = 0.3
KILLED_EXIT_CODE = 128 + signal.SIGKILL


def _read(path: str) -> str:
    try:
        with real_open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.read(8192).decode(errors="replace")
    except OSError:
        return ""


def _list(path: str) -> list[str]:
    try:
        return [name for name in os.listdir(f"/proc/{path}") if name.isdecimal()]
    except OSError:
        return []


def _process_tree() -> dict[str, str]:
    """Returns the stat of this process and of each descendant, by pid."""
    stats = {pid: stat for pid in _list("") if (stat := _read(f"{pid}/stat"))}
    stats = {pid: stat for pid, stat in stats.items() if "(ddpwatch-gpus)" not in stat}
    parents = {pid: stat.rpartition(")")[2].split()[1] for pid, stat in stats.items()}
    found = {str(os.getpid())}
    while more := {pid for pid, parent in parents.items() if parent in found} - found:
        found |= more
    return {pid: stats[pid] for pid in found}


def _sockets(pid: str) -> list[str]:
    targets = []
    for descriptor in _list(f"{pid}/fd"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return [target for target in targets if target.startswith("socket:")]


_written: list[open_files.OpenFile] = []
_scanning: set[bool] = set()


def _scan_open_files(pids: list[int]) -> None:
    """Runs on a thread of its own, since a file may be on a dead mount."""
    try:
        found = open_files.find(pids)
        _written[:] = [file._replace(path=frames.text(file.path, 1000)) for file in found]
    finally:
        _scanning.clear()


def relay(ranks: Iterable[str]) -> dict[str, Any]:
    """Returns the files of /proc that the watchdog reads during a stall."""
    rank_pids = {name.partition("-")[0] for name in ranks}
    files = {}
    lists = {}
    links = {}
    tree = _process_tree()
    if not _scanning:
        _scanning.add(True)
        start_new_thread(_scan_open_files, (list(map(int, tree)),))
    for pid, stat in tree.items():
        files.update({f"{pid}/stat": stat, f"{pid}/io": _read(f"{pid}/io")})
        lists[f"{pid}/task"] = _list(f"{pid}/task")
        links[f"{pid}/fd"] = _sockets(pid)
        for tid in lists[f"{pid}/task"]:
            for name in ("stat", "io", "status") if pid in rank_pids else ("io",):
                path = f"{pid}/task/{tid}/{name}"
                text = _read(path)
                files[path] = text[text.find("voluntary_") :] if name == "status" else text
    copies = {"files": files, "lists": lists, "links": links, "written": list(_written)}
    return {"at": monotonic(), **copies}


def _signal_descendants(number: int) -> bool:
    """Returns whether any descendant was alive."""
    live = [
        int(pid)
        for pid, stat in _process_tree().items()
        if int(pid) != os.getpid() and stat.rpartition(")")[2].split()[0] != "Z"
    ]
    for pid in live:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
    return bool(live)


class TrainerShutdown:
    """Ends the descendants and then this process, with a code that Kubernetes takes for failure.

    The probe's thread creates it when the sidecar asks, and then polls it.
    """

    def __init__(self, request: Request, trains: bool) -> None:
        if os.path.basename(request["termination_log"]) == "termination-log":
            with contextlib.suppress(OSError):
                flags = os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
                with real_open(os.open(request["termination_log"], flags), "wb") as file:
                    file.write(request["verdict"].encode())
        self._began = monotonic()
        self._handles_sigterm = trains and callable(signal.getsignal(signal.SIGTERM))
        if not trains:
            libc.hold_main_thread()  # a launcher would restart the ranks, or cut their grace short
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
            _signal_descendants(number)
        if self._handles_sigterm:
            os.kill(os.getpid(), signal.SIGTERM)
        while _signal_descendants(0) and monotonic() - self._began < QUICK_EXIT_S:
            sleep(0.01)

    def poll(self, request: Request) -> None:
        """Exits once the sidecar ends the grace period, or nothing is left to wait for."""
        overdue = request.get("kill") or monotonic() - self._began > MAX_GRACE_S
        if overdue or not (self._handles_sigterm or _signal_descendants(0)):
            self.at_exit()

    def at_exit(self) -> None:
        _signal_descendants(signal.SIGSTOP)
        _signal_descendants(signal.SIGKILL)
        os._exit(KILLED_EXIT_CODE)  # a container's first process can't be sent SIGKILL from inside
