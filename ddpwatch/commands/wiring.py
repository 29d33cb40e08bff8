"""Puts together what every watching command needs, whatever its job."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from ddpwatch.diagnose.restarts import Restarts
from ddpwatch.jobs.job import Job, LaunchError
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.observe.gpus import GpuMonitor
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.report.board import Board
from ddpwatch.report.events import Events
from ddpwatch.report.hooks import Hooks
from ddpwatch.report.reporter import Reporter
from ddpwatch.report.runs import RunFolder
from ddpwatch.settings import Settings
from ddpwatch.watchdog.guard import contained
from ddpwatch.watchdog.parts import Parts
from ddpwatch.watchdog.team import Team


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)


@contextlib.contextmanager
def wired(
    settings: Settings, words: Sequence[str], signals: Signals
) -> Iterator[Callable[[Job, Reaper, Heartbeats], Parts]]:
    """Bad settings raise here, before any rank starts. A LaunchError is logged and swallowed."""
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(contextlib.closing(RunFolder(settings.dir)))
        events = stack.enter_context(contextlib.closing(Events(run.path, run.id, settings)))

        def keep(part: T) -> T:
            """An error in closing it must not change the exit code."""
            stack.callback(contained(events)(part.close))
            return part

        board = keep(Board(run, events, settings))
        hooks = keep(Hooks(settings, events, lambda: bool(signals.stops)))
        reporter = keep(Reporter(run, events, words, hooks.incident_saved))
        gpus = keep(GpuMonitor(dict(os.environ)))

        def parts(job: Job, reaper: Reaper, heartbeats: Heartbeats) -> Parts:
            restarts = Restarts(job.max_restarts, settings, os.environ.get("MASTER_PORT"))
            team = keep(Team(settings, job, restarts, events, signals))
            return Parts(
                settings,
                job,
                signals,
                reaper,
                heartbeats,
                gpus,
                run,
                events,
                reporter,
                board,
                restarts,
                team,
            )

        try:
            yield parts
        except LaunchError as error:
            events.emit("launch_failed", "error", str(error))
