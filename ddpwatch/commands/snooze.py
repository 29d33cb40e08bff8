"""`ddpwatch snooze DURATION`: stop a live run's clocks for a while."""

import time

from ddpwatch import text
from ddpwatch.model import Exit, UsageError
from ddpwatch.report import run_finder
from ddpwatch.settings import Settings, parse_duration

ANSWER_S = 10.0


def main(arguments: list[str], settings: Settings) -> int:
    if len(arguments) != 1:
        raise UsageError(
            "snooze takes one duration, such as `ddpwatch snooze 30m`; 0 ends a snooze"
        )
    try:
        seconds = parse_duration(arguments[0], zero=True)
    except ValueError as error:
        raise UsageError(f"snooze: {error}") from None
    run = run_finder.live_run(settings.dir)
    try:
        request = run_finder.ask_snooze(run, seconds)
    except OSError as error:
        raise UsageError(
            f"can't write to {str(run)!r} ({error.strerror}); run this as the job's user"
        ) from None
    deadline = time.monotonic() + ANSWER_S
    while request.exists():
        if time.monotonic() > deadline:
            print(
                text.printable(
                    f"run {run.name} has not answered; it will snooze when it next looks"
                )
            )
            return Exit.FAILED
        time.sleep(0.05)
    print(
        text.printable(
            f"run {run.name} "
            + (f"is snoozed for {text.duration(seconds)}" if seconds else "is watched again")
        )
    )
    return Exit.SUCCESS
