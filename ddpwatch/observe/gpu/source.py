"""Where the GPU sampler's messages come from, and our own child as their source."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from ddpwatch.model import HELPER_ENVIRONMENT

START_S = 30.0  # for Python to start, on a cold network file system
CHUNK_BYTES = 1 << 16
# Without `site`, which would run the probe and every .pth file, and immune to PYTHONWARNINGS=error.
_FLAGS = ("-S", "-Wignore")
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from ddpwatch.observe.gpu.sampler.gpu_sampler import main; main(int(sys.argv[1]))"
)


class Source(Protocol):
    """One sampler process, from start to exit. No method blocks."""

    def read(self) -> bytes | None:
        """Returns what has come since the last call; None once the sampler has ended."""

    def ask(self) -> int:
        """Ask for a reading now. Returns how many requests that made."""

    def close(self) -> None: ...


def _import_path() -> list[str]:
    """Ours, without the working directory, where a job's own `select.py` or `json.py` may lie."""
    here = os.path.realpath(".")
    path = [entry for entry in sys.path if os.path.realpath(entry) != here]
    root = str(Path(__file__).parents[3])
    return path if root in path else [root, *path]


class ChildSampler:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, *_FLAGS, "-c", _BOOT, str(os.getpid()), *_import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**environ, **HELPER_ENVIRONMENT},
            start_new_session=True,
            bufsize=0,
        )
        assert process.stdin and process.stdout
        self._requests = process.stdin
        self._messages = process.stdout
        for pipe in (self._requests, self._messages):
            os.set_blocking(pipe.fileno(), False)

    def read(self) -> bytes | None:
        try:
            return os.read(self._messages.fileno(), CHUNK_BYTES) or None
        except OSError:
            return b""

    def ask(self) -> int:
        try:
            return os.write(self._requests.fileno(), b"?")
        except OSError:
            return 0

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._process.kill()
        self._requests.close()
        self._messages.close()
        # Long enough to reap a healthy one. One that is inside the driver may never die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.05)
