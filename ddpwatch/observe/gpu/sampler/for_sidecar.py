"""The sampler in the trainer's container: a probe starts it, and a sidecar reads its file."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time

from .gpu_sampler import Sampler

NAME = "ddpwatch-gpus"  # by which the probe tells it from the job's processes
MAX_LOG_BYTES = 256 << 10
WANTED_CHECK_S = 0.2


class LockedLog:
    """A file of lines that is replaced when it is full. Its lock shows that the writer lives."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor = self._create()

    def _create(self) -> int:
        draft = f"{self._path}.new"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o660)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.replace(draft, self._path)
        return descriptor

    def write(self, line: bytes) -> None:
        if os.fstat(self._descriptor).st_size > MAX_LOG_BYTES:
            full = self._descriptor
            self._descriptor = self._create()
            os.close(full)
        os.write(self._descriptor, line)


def _is_wanted(folder: str, host: str, log: str) -> bool:
    pid, started = host.split("-")
    with open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
    if fields[0] in (b"Z", b"X") or fields[19] != started.encode():
        return False
    with open(os.path.join(folder, "request.json"), "rb") as request:
        return bool(json.load(request).get("gpu_sampler") == [host, log])


def main(folder: str, host: str, log: str) -> None:
    """Runs for as long as the process `host` lives, and the sidecar asks for `log`."""
    with open("/proc/self/comm", "w") as name:
        name.write(NAME)
    if os.fork():  # so that it is not the child of a script that waits for all of its own
        os._exit(0)
    os.setsid()
    os.closerange(3, 1 << 16)  # the script's pipes and sockets must close when it does

    def keep_alive() -> None:
        with contextlib.suppress(OSError, ValueError):
            while _is_wanted(folder, host, log):
                time.sleep(WANTED_CHECK_S)

    Sampler(LockedLog(os.path.join(folder, log)).write).run(keep_alive)
