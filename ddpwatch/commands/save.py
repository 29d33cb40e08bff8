"""`ddpwatch save`: asks the live run for a rescue now, and waits for it."""

import contextlib
import sys
import time
from argparse import Namespace

from ddpwatch import text
from ddpwatch.model import Exit, UsageError, decode
from ddpwatch.report import run_finder
from ddpwatch.report.run_folder import SAVE_REPLY, SAVE_REQUEST
from ddpwatch.settings import Settings

REPLY_TIMEOUT_S = 90.0


def main(_arguments: Namespace, settings: Settings) -> int:
    run = run_finder.live_run(settings.dir)
    try:
        (run / SAVE_REPLY).unlink(missing_ok=True)
        (run / SAVE_REQUEST).touch()
    except OSError as error:
        raise UsageError(
            f"can't write to {str(run)!r} ({error.strerror}); run this as the job's user"
        ) from None
    saved = False
    message = "the run has ended, or does not answer"
    deadline = time.monotonic() + REPLY_TIMEOUT_S
    while time.monotonic() < deadline and run_finder.is_live(run):
        with contextlib.suppress(OSError, ValueError):
            saved, message = decode((run / SAVE_REPLY).read_bytes(), tuple[bool, str])
            break
        time.sleep(0.05)
    if not saved:
        print(text.printable(f"ddpwatch: nothing was saved: {message}"), file=sys.stderr)
        return Exit.FAILED
    print(text.printable(message))
    return Exit.SUCCESS
