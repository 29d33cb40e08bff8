"""What lasts for a whole run."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ddpwatch import text
from ddpwatch.jobs.job import Job, LaunchError
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Event, EventName, FinishEvent, Level, RunIdentity, WorkAtRisk
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.report import job_label
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.hooks.dispatch import Hooks
from ddpwatch.report.incidents.reporter import Reporter
from ddpwatch.report.run_folder import RunFolder
from ddpwatch.report.status.publisher import StatusPublisher
from ddpwatch.settings import Settings
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.gpu_watch import GpuWatch


class Mode(Enum):
    TORCHRUN = auto()  # ddpwatch is the agent, and meets other nodes at torch's rendezvous
    COMMAND = auto()  # it starts a command, which may start ranks of its own
    SIDECAR = auto()  # somebody else starts the trainer, and restarts it


@dataclass(frozen=True)
class Target:
    """The watched job: how it is started, how its processes are found, and where they report."""

    job: Job
    reaper: Reaper
    heartbeats: Heartbeats


class RunContext:
    """The settings and the outputs. Making it checks them, so do that before any rank starts.

    Its `with` block closes them, and logs a LaunchError in place of raising it.
    """

    def __init__(
        self, mode: Mode, settings: Settings, command: Sequence[str], signals: Signals
    ) -> None:
        self.mode = mode
        self.settings = settings
        self.signals = signals
        # Ranks that have ever reported, by pid, since one may be renumbered as it joins a group.
        self.watched_ranks: dict[int | None, int] = {}
        self.longest_stall_s = 0.0
        self.at_risk: WorkAtRisk | None = None
        with contextlib.ExitStack() as self._stack:
            self.folder = self._stack.enter_context(contextlib.closing(RunFolder(settings.dir)))
            self.identity = RunIdentity(self.folder.id, text.unicode(socket.gethostname()))
            self.events = events = EventLog(self.folder.path, self.identity, settings)
            self._stack.callback(events.close)
            job = job_label.of_this_job(settings.name, command, os.environ)
            self.publisher = StatusPublisher(self.folder, events, settings, job)
            self.on_close(self.publisher.close)
            status = self.publisher.status
            sidecar = mode is Mode.SIDECAR
            hooks = Hooks(settings, events, status, lambda: bool(signals.stops), sidecar=sidecar)
            self.on_close(hooks.close)
            self.reporter = Reporter(self.folder, events, command, hooks.incident_saved)
            self.on_close(self.reporter.close)
            self.gpus = GpuWatch(settings, events, warn_if_absent=mode is not Mode.SIDECAR)
            self.on_close(self.gpus.monitor.close)
            self._stack = self._stack.pop_all()

    def on_close(self, close: Callable[[], None]) -> None:
        """An error in closing must not change the exit code."""
        self._stack.callback(contained(self.events)(close))

    def emit(self, event: Event | None) -> None:
        with contained(self.events):
            if event:
                self.events.emit(event)

    def announce_finish(
        self, code: int, duration_s: float, own_code: int | None = None, restarts: int = 0
    ) -> None:
        """Emits the last event of a run. `own_code` is the exit code of the watched command."""
        message = f"finished with exit code {code}"
        if restarts:
            message += f", after {text.count(restarts, 'restart')}"
        if own_code not in (None, code):
            message += f"; the command's own was {own_code}"
        fields = {
            "exit_code": code,
            "command_exit_code": own_code,
            "duration_s": duration_s,
            "watched_ranks": len(set(self.watched_ranks.values())),
            "longest_stall_s": self.longest_stall_s,
        }
        level = Level.ERROR if code else None
        self.emit(FinishEvent(EventName.JOB_FINISHED, message, fields, level, exit_code=code))

    def __enter__(self) -> "RunContext":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, LaunchError):
            self.emit(Event(EventName.LAUNCH_FAILED, str(error)))
        self._stack.close()
        return isinstance(error, LaunchError)
