"""Starts the GPU sampler for a sidecar, whose own container lacks the driver's library."""

from __future__ import annotations

import contextlib
import json
import os
import sys

from ..files import real_open

_BOOT = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from sampler.for_sidecar import main; main(*sys.argv[2:])"
)
# With PYTHONPATH or DDPWATCH_JOB, the sampler would count as one of the job's processes.
_WITHHELD = ("PYTHONPATH", "PYTHONSAFEPATH", "DDPWATCH_")


def start(folder: str, host: str, log: str) -> None:
    try:
        _spawn(folder, host, log)
    except OSError as error:
        absent = f"the trainer's Python can't be started to read them ({error.strerror})"
        path = os.path.join(folder, log)
        with real_open(f"{path}.new", "x") as file:
            print(json.dumps({"at": 0, "absent": absent}), file=file)
        os.replace(f"{path}.new", path)


def _spawn(folder: str, host: str, log: str) -> None:
    """Uses posix_spawn, which neither copies a rank's memory nor runs its fork handlers."""
    package = os.path.join(os.path.dirname(folder), "_ddpwatch_gpus")
    pid = os.posix_spawn(
        sys.executable,
        [sys.executable, "-S", "-B", "-Wignore", "-c", _BOOT, package, folder, host, log],
        {name: value for name, value in dict(os.environ).items() if not name.startswith(_WITHHELD)},
        file_actions=[(os.POSIX_SPAWN_OPEN, n, os.devnull, os.O_RDWR, 0) for n in (0, 1, 2)],
        setsigmask=(),
    )
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)  # the sampler forks and exits before it touches the driver
