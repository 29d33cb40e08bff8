"""The private folder through which probes report, and the guardian that goes with it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ddpwatch.model import HELPER_ENVIRONMENT, UsageError

_GUARDIAN = Path(__file__).with_name("guardian.py")


def make_folder() -> Path:
    # In memory if possible: the run's folder and TMPDIR may be on a slow or a full disk.
    with contextlib.suppress(OSError):
        if shutil.disk_usage("/dev/shm").free > 16 << 20:
            return Path(tempfile.mkdtemp(prefix="ddpwatch-", dir="/dev/shm"))
    try:
        return Path(tempfile.mkdtemp(prefix="ddpwatch-"))
    except OSError as error:
        message = f"no temporary folder can be made ({error.strerror}); set TMPDIR"
        raise UsageError(message) from None


@contextlib.contextmanager
def guarded_folder() -> Iterator[Path]:
    """Unless the block ends normally, the guardian ends whatever is left of the job."""
    folder = make_folder()
    environment = {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
    # Its command line does not name ddpwatch, so that `pkill -9 -f ddpwatch` spares the guardian.
    guardian = subprocess.Popen(
        [sys.executable, "-I", "-S", _GUARDIAN.name],
        cwd=_GUARDIAN.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**environment, **HELPER_ENVIRONMENT, "DDPWATCH_GUARDED": str(folder)},
        start_new_session=True,
    )
    assert guardian.stdin
    # The guardian acts when this pipe closes, so a rank forked from us must not hold it open.
    os.register_at_fork(after_in_child=guardian.stdin.close)
    stand_down = b""
    try:
        yield folder
        stand_down = b"."
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            guardian.communicate(stand_down, timeout=5)
        for path in ((folder / "beats").resolve(), folder):  # beats may be a symlink
            shutil.rmtree(path, ignore_errors=True)
