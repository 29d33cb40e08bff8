"""`ddpwatch torchrun` and `ddpwatch run`: wires a job to the watchdog."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ddpwatch import settings as options
from ddpwatch.commands import warm
from ddpwatch.commands.wiring import wired
from ddpwatch.jobs import command, probe_folder
from ddpwatch.jobs.job import Job
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.jobs.torchrun import command_line
from ddpwatch.model import Exit, UsageError
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.settings import Settings
from ddpwatch.watchdog import Watchdog


@contextlib.contextmanager
def _wired(
    settings: Settings, words: Sequence[str]
) -> Iterator[tuple[Path, Signals, Callable[[Job], int]]]:
    signals, reaper = Signals(), Reaper()
    with wired(settings, words, signals) as parts, probe_folder.guarded_folder() as probe:

        def watch(job: Job) -> int:
            assembled = parts(job, reaper, Heartbeats(probe))
            with warm.standing_by(assembled):
                return Watchdog(assembled).run()

        yield probe, signals, watch


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """For importing torch, whose objects live for ever: searching them only delays the ranks."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def torchrun(words: list[str], given: dict[str, str]) -> int:
    options.load(given, os.environ)  # a mistake here need not wait for torch's import
    with _uncollected():
        arguments = command_line.parse(words, given)
        from ddpwatch.jobs.torchrun.job import launch

    with _wired(options.load(given, os.environ), ["torchrun", *words]) as (probe, signals, watch):
        return launch(arguments, probe, signals, watch)
    return Exit.FAILED


def run(words: list[str], given: dict[str, str]) -> int:
    restarts = options.parse_restarts(
        given.get(options.MAX_RESTARTS)
        or os.environ.get("DDPWATCH_MAX_RESTARTS", "").strip()
        or "0"
    )
    settings = options.load(given, os.environ)
    if not words:
        raise UsageError("run needs a command: ddpwatch run -- python train.py")
    command.check(words)
    with _wired(settings, words) as (probe, signals, watch):
        return watch(command.CommandJob(words, restarts, probe, signals))
    return Exit.FAILED
