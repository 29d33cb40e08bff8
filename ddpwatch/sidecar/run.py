"""The sidecar's run: each start of the trainer, by somebody else, is an attempt."""

import os
import signal
import threading
import time
from dataclasses import replace

from ddpwatch.model import DetailLevel, End, Event, EventName, Outcome
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.sidecar.gpu_source import TrainerSampler
from ddpwatch.sidecar.job import SidecarJob, TrainerReaper
from ddpwatch.sidecar.probe_dir import ProbeDir
from ddpwatch.sidecar.termination_log import TerminationLog
from ddpwatch.sidecar.trainer import Trainer
from ddpwatch.watchdog.context import RunContext, Target
from ddpwatch.watchdog.job_view import Conclusion
from ddpwatch.watchdog.monitor import Monitor
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.run import Watchdog
from ddpwatch.watchdog.shutdown import Shutdown
from ddpwatch.watchdog.tick import TICK_S

PTRACE_CHECK_S = 2.0  # probes take up to half a second to allow us ptrace
LAST_WATCH_S = 4.0  # the most that a sidecar which was told to stop waits for a verdict
NO_TRAINER_S = 60.0
_BY_PROXY = (
    "; the launcher's probe reads and ends the ranks in the sidecar's place. There are no native"
    " frames, and no stack of a rank that is stopped or holds the GIL"
)
_MISSING = {
    "process_namespace": "the trainer's processes are in another PID namespace (set"
    " shareProcessNamespace: true in the pod)" + _BY_PROXY,
    "user": "the trainer runs as another user (give both containers the same runAsUser)"
    + _BY_PROXY,
    "files": "the trainer's reports can't be read, so hangs are NOT detected: give both containers"
    " the same runAsUser",
    "ptrace": "ptrace is denied, so stacks have no native frames; the SYS_PTRACE capability allows"
    " it. Python stacks and verdicts don't need it",
    "gpu": "the trainer uses GPUs, but NVML works in neither its container nor the sidecar's, so"
    " heat and faults are not seen, and no wait for a GPU is taken for a hang: add `utility` to"
    " the trainer's NVIDIA_DRIVER_CAPABILITIES",
    "trainer": "no rank has reported yet, so nothing is watched: the trainer needs the shared"
    " folder on its PYTHONPATH, the right to write there, and a Python run without -I, -E or -S",
}


class _Leave(Exception):
    """The sidecar was told to stop, which is no reason to touch the trainer."""


def _may_trace(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


class Sidecar(Watchdog):
    """Signals the trainer only after a verdict. A signal to the sidecar ends the sidecar alone."""

    def __init__(self, context: RunContext, trainer: Trainer, probe_dir: ProbeDir) -> None:
        job = SidecarJob(trainer, self._check_access)
        super().__init__(context, Target(job, TrainerReaper(trainer), probe_dir))
        self._trainer = trainer
        self._probe_dir = probe_dir
        self._log = TerminationLog(os.environ, self._reachable_launchers)
        self._events.listeners.append(self._log)
        self._events.shares_stderr = False
        self._missing: set[str] = set()
        self._next_check = 0.0
        self._gpu_host: ProcessId | None = None  # whose probe has been asked to start a sampler

    def run(self) -> int:
        """Runs until a signal comes. Each attempt has its own `job_finished`."""
        self._identity.attempt = self._probe_dir.memory.attempt
        message = "waiting for the trainer's ranks to report"
        self._events.emit(Event(EventName.SIDECAR_STARTED, message))
        try:
            self._take_over()
            while True:
                self._await_trainer()
                super().run()
                self._next_attempt()
        except _Leave:
            number = self._signals.stops[0]
            self._conclude_rescues(128 + number)
            message = f"got {signal.Signals(number).name}; the trainer is left as it is"
            self._events.emit(Event(EventName.SIDECAR_STOPPED, message))
            return 128 + number
        finally:
            self._probe_dir.ask(DetailLevel.STATUS, [], 0, final=False)
            self._log.flush()

    def _take_over(self) -> None:
        """Goes on from where an earlier sidecar stopped."""
        earlier = self._probe_dir.memory
        context = self._context
        self._trainer.find()
        launchers = [str(launcher) for launcher in self._trainer.launchers]
        if not set(launchers) & set(earlier.launchers):
            self._identity.attempt += bool(earlier.launchers) and not earlier.ending
            self._probe_dir.tell(attempt=self._identity.attempt, launchers=launchers, ending=False)
        elif earlier.ending:
            self._events.emit(Event(EventName.JOB_STOPPING, "ending the trainer, as was decided"))
            self._identity.attempt = max(0, earlier.attempt - 1)
            self._stop(Shutdown(context, Node(context, self._target), self._session), 0.0)
            self._next_attempt()

    def _await_trainer(self) -> None:
        warn_at = time.monotonic() + NO_TRAINER_S
        while not self._signals.stops:
            self._probe_dir.tell()
            if self._trainer.find():
                self._next_check = time.monotonic() + PTRACE_CHECK_S
                return
            if self._probe_dir.denied:
                self._warn_missing("files")
            if time.monotonic() > warn_at and not self._identity.attempt:
                self._warn_missing("trainer")
            self._signals.take_others()
            self._signals.sleep(TICK_S)
        raise _Leave

    def _next_attempt(self) -> None:
        self._identity.attempt += 1
        self._trainer.release(self._identity.attempt)

    def _reachable_launchers(self) -> list[int]:
        return [launcher.pid for launcher in self._trainer.launchers if self._trainer.direct]

    def _warn_missing(self, what: str) -> None:
        if what not in self._missing:
            self._missing.add(what)
            self._events.emit(Event(EventName.SIDECAR_LIMITED, _MISSING[what], {"missing": what}))

    def _check_access(self) -> None:
        """Finds, in each poll, a source of GPU readings, and warns of what the sidecar can't do."""
        trainer = self._trainer
        gpus = self._context.gpus.monitor
        running = self._trainer.running()
        # On Kubernetes only the trainer's container has the driver's library.
        if running and self._gpu_host not in running and (gpus.absent or self._gpu_host):
            host = self._gpu_host = running[0]
            gpus.read_from(lambda: TrainerSampler(self._probe_dir, host))
        if gpus.absent and self._gpu_host in running:
            self._context.gpus.note_absence()
        if not trainer.direct:
            self._warn_missing("user" if trainer.seen else "process_namespace")
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + 5 * PTRACE_CHECK_S
            if not all(map(_may_trace, self._reachable_launchers())):
                self._warn_missing("ptrace")
            if gpus.absent and "gpu" not in self._missing and any(b.cuda for b in trainer.beats()):
                self._warn_missing("gpu")

    def _watch(self, monitor: Monitor) -> Conclusion:
        """Kubernetes stops a sidecar as soon as the trainer has ended, so diagnose that first."""
        conclusion = monitor.watch()
        if conclusion.end is not End.SIGNALLED:
            return conclusion
        if monitor.node.poll() is Outcome.RUNNING:
            raise _Leave
        self._session.announce_stop()
        stops = self._signals.stops
        self._signals.stops = []
        limit = threading.Timer(LAST_WATCH_S, self._signals.note, stops[:1])
        limit.start()
        try:
            conclusion = monitor.watch()
        finally:
            limit.cancel()
            self._signals.stops[:0] = stops
            self._events.release()
        if conclusion.end not in (End.SUCCEEDED, End.FAULT):
            raise _Leave
        return replace(conclusion, end=End.DETACHED) if conclusion.end is End.FAULT else conclusion

    def _finish(self, node: Node) -> int:
        number = self._trainer.stopped_by
        return 128 + number if number else super()._finish(node)

    def _stop(self, shutdown: Shutdown, grace_s: float, *, in_full: bool = False) -> list[int]:
        self._log.flush()
        self._trainer.condemn(self._identity.attempt + 1, self._log.path, self._log.message)
        survivors = super()._stop(shutdown, grace_s, in_full=in_full)
        if not self._trainer.direct and self._trainer.running():
            message = (
                "the trainer is still running: its probe did not end it, and the sidecar can't"
                " signal it without shareProcessNamespace and the same user"
            )
            self._events.emit(Event(EventName.KILL_FAILED, message))
        return survivors
