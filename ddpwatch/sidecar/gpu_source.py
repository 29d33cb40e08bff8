"""GPU readings from a sampler in the trainer's container, which alone has the driver's library."""

import fcntl
import os
import secrets
import time

from ddpwatch.observe.gpu.source import CHUNK_BYTES, START_S
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.sidecar.probe_dir import ProbeDir


class TrainerSampler:
    """Gives a GpuMonitor the readings that are taken in the trainer's container.

    The probe in `host`, one of the trainer's processes, starts the sampler, which writes them to a
    file in the shared folder.
    """

    def __init__(self, probe_dir: ProbeDir, host: ProcessId) -> None:
        self._probe_dir = probe_dir
        self._host = host
        self._log = f"gpus-{secrets.token_hex(4)}.log"
        self._descriptor: int | None = None
        self._deadline = time.monotonic() + START_S
        probe_dir.discard("gpus-*")
        probe_dir.tell(gpu_sampler=[str(host), self._log])

    def read(self) -> bytes | None:
        if self._descriptor is None:
            try:
                self._descriptor = self._probe_dir.open(self._log)
            except (OSError, ValueError):
                starting = self._probe_dir.alive(self._host) and time.monotonic() < self._deadline
                return b"" if starting else None
        written = self._has_writer(self._descriptor)
        if (data := os.read(self._descriptor, CHUNK_BYTES)) or written:
            return data
        # The file has no writer left. If the sampler is alive, it has started a new file.
        try:
            successor = self._probe_dir.open(self._log)
        except (OSError, ValueError):
            return None
        same = os.path.sameopenfile(successor, self._descriptor)
        os.close(self._descriptor)
        self._descriptor = successor
        return None if same else os.read(successor, CHUNK_BYTES)

    @staticmethod
    def _has_writer(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
        return False

    def ask(self) -> int:
        return 0  # its readings are a second old at most

    def close(self) -> None:
        self._probe_dir.tell(gpu_sampler=None)
        self._probe_dir.discard("gpus-*")
        if self._descriptor is not None:
            os.close(self._descriptor)
