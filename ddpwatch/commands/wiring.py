"""Puts together what every watching command needs, whatever its job."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from ddpwatch import text
from ddpwatch.diagnose.restarts import Restarts
from ddpwatch.jobs.job import Job, LaunchError
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Event, EventName, RunIdentity
from ddpwatch.observe.gpu.monitor import GpuMonitor
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.hooks.dispatch import Hooks
from ddpwatch.report.incidents.reporter import Reporter
from ddpwatch.report.run_folder import RunFolder
from ddpwatch.report.status.publisher import StatusPublisher
from ddpwatch.settings import Settings
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.multinode.restart import RestartCoordinator


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)


@contextlib.contextmanager
def wired(
    settings: Settings, words: Sequence[str], signals: Signals
) -> Iterator[Callable[[Job, Reaper, Heartbeats], RunContext]]:
    """Bad settings raise here, before any rank starts. A LaunchError is logged and swallowed."""
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(contextlib.closing(RunFolder(settings.dir)))
        identity = RunIdentity(run.id, text.unicode(socket.gethostname()))
        events = stack.enter_context(contextlib.closing(EventLog(run.path, identity, settings)))

        def keep(part: T) -> T:
            """An error in closing it must not change the exit code."""
            stack.callback(contained(events)(part.close))
            return part

        publisher = keep(StatusPublisher(run, events, settings))
        hooks = keep(Hooks(settings, events, lambda: bool(signals.stops)))
        reporter = keep(Reporter(run, events, words, hooks.incident_saved))
        gpus = keep(GpuMonitor(dict(os.environ)))

        def parts(job: Job, reaper: Reaper, heartbeats: Heartbeats) -> RunContext:
            restarts = Restarts(job.max_restarts, settings, os.environ.get("MASTER_PORT"))
            coordinator = keep(RestartCoordinator(settings, job, restarts, events, signals))
            return RunContext(
                settings,
                job,
                signals,
                reaper,
                heartbeats,
                gpus,
                run,
                events,
                reporter,
                publisher,
                restarts,
                coordinator,
            )

        try:
            yield parts
        except LaunchError as error:
            events.emit(Event(EventName.LAUNCH_FAILED, str(error)))
