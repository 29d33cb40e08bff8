"""`ddpwatch snooze DURATION`: stop a live run's clocks for a while."""

import time
from argparse import Namespace

from ddpwatch import text
from ddpwatch.model import Exit, UsageError
from ddpwatch.report import run_finder
from ddpwatch.settings import Settings, parse_duration

REPLY_TIMEOUT_S = 10.0


def main(arguments: Namespace, settings: Settings) -> int:
    try:
        seconds = parse_duration(arguments.operand, zero=True)
    except ValueError as error:
        raise UsageError(f"snooze: {error}") from None
    run = run_finder.live_run(settings.dir)
    try:
        request = run_finder.ask_snooze(run, seconds)
    except OSError as error:
        raise UsageError(
            f"can't write to {str(run)!r} ({error.strerror}); run this as the job's user"
        ) from None
    name = text.printable(run.name)
    deadline = time.monotonic() + REPLY_TIMEOUT_S
    while request.exists():
        if time.monotonic() > deadline:
            print(f"run {name} has not answered; it will snooze once it reads the request")
            return Exit.FAILED
        time.sleep(0.05)
    state = f"snoozed for {text.duration(seconds)}" if seconds else "watched again"
    print(f"run {name} is {state}")
    return Exit.SUCCESS
