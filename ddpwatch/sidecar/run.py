"""The same watch, over each life of a trainer that somebody else starts."""

import os
import signal
import threading
import time

from ddpwatch.model import DetailLevel, Event, EventName, Outcome
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.sidecar.gpu_source import TrainerSampler
from ddpwatch.sidecar.job import SidecarJob
from ddpwatch.sidecar.probe_dir import ProbeDir
from ddpwatch.sidecar.termination_log import TerminationLog
from ddpwatch.sidecar.trainer import Trainer
from ddpwatch.watchdog.attempt import TICK_S, Attempt
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.run import Watchdog
from ddpwatch.watchdog.stop import Shutdown

CHECK_S = 2.0  # probes take up to half a second to allow us ptrace
LAST_LOOK_S = 4.0  # other nodes may keep a verdict waiting
UNHEARD_S = 60.0
_DEPUTY = (
    "; the launcher's probe reads and ends the ranks in the sidecar's place. There are no native"
    " frames, and no stack of a rank that is stopped or holds the GIL"
)
_MISSING = {
    "process_namespace": "the trainer's processes are in another PID namespace (set"
    " shareProcessNamespace: true in the pod)" + _DEPUTY,
    "user": "the trainer runs as another user (give both containers the same runAsUser)" + _DEPUTY,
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
    def __init__(
        self, context: RunContext, job: SidecarJob, trainer: Trainer, volume: ProbeDir
    ) -> None:
        super().__init__(context)
        self._trainer, self._volume = trainer, volume
        self._log = TerminationLog(os.environ, self._reachable_launchers)
        self._events.listeners.append(self._log)
        self._events.shares_stderr = False
        self._said: set[str] = set()
        self._next_check = 0.0
        self._gpu_host: ProcessId | None = None  # whose probe has been asked to start a sampler
        job.on_poll = self._check_limits
        context.gpus_are_the_trainers = True

    def run(self) -> int:
        """Until a signal. Each life of the trainer is an attempt, with its own `job_finished`."""
        self._events.identity.attempt = self._volume.memory.attempt
        self._events.emit(
            Event(EventName.SIDECAR_STARTED, "waiting for the trainer's ranks to report")
        )
        try:
            self._take_over()
            while True:
                self._await_trainer()
                super().run()
                self._next_life()
        except _Leave:
            number = self._signals.stops[0]
            self._events.emit(
                Event(
                    EventName.SIDECAR_STOPPED,
                    f"got {signal.Signals(number).name}; the trainer is left as it is",
                )
            )
            return 128 + number
        finally:
            self._volume.ask(DetailLevel.STATUS, [], 0, final=False)
            self._log.flush()

    def _take_over(self) -> None:
        """Go on from where an earlier sidecar stopped."""
        memory = self._volume.memory
        self._trainer.find()
        same = set(map(str, self._trainer.launchers)) & set(memory.launchers)
        if same and memory.ending:
            self._events.emit(Event(EventName.JOB_STOPPING, "ending the trainer, as was decided"))
            self._events.identity.attempt = max(0, memory.attempt - 1)
            self._stop(Shutdown(self._context, Node(self._context)), 0.0)
            self._next_life()
        elif not same:
            self._events.identity.attempt += bool(memory.launchers) and not memory.ending
            names = [str(launcher) for launcher in self._trainer.launchers]
            self._volume.tell(attempt=self._events.identity.attempt, launchers=names, ending=False)

    def _await_trainer(self) -> None:
        unheard_at = time.monotonic() + UNHEARD_S
        while not self._signals.stops:
            self._volume.tell()
            if self._trainer.find():
                self._next_check = time.monotonic() + CHECK_S
                return
            if self._volume.denied:
                self._lacks("files")
            if time.monotonic() > unheard_at and not self._events.identity.attempt:
                self._lacks("trainer")
            self._signals.take_others()
            self._signals.sleep(TICK_S)
        raise _Leave

    def _next_life(self) -> None:
        self._events.identity.attempt += 1
        self._trainer.release(self._events.identity.attempt)

    def _reachable_launchers(self) -> list[int]:
        return [launcher.pid for launcher in self._trainer.launchers if self._trainer.direct]

    def _lacks(self, what: str) -> None:
        if what not in self._said:
            self._said.add(what)
            self._events.emit(Event(EventName.SIDECAR_LIMITED, _MISSING[what], {"missing": what}))

    def _borrow_gpus(self) -> None:
        """On Kubernetes only the trainer's container has the driver's library."""
        gpus, running = self._context.gpus, self._trainer.running()
        if running and self._gpu_host not in running and (gpus.absent or self._gpu_host):
            host = self._gpu_host = running[0]
            gpus.read_from(lambda: TrainerSampler(self._volume, host))
        if gpus.absent and self._gpu_host in running:
            self._events.once(Event(EventName.GPU_UNAVAILABLE, f"no GPU readings: {gpus.absent}"))

    def _check_limits(self) -> None:
        trainer = self._trainer
        self._borrow_gpus()
        if not trainer.direct:
            self._lacks("user" if trainer.seen else "process_namespace")
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + 5 * CHECK_S
            if not all(map(_may_trace, self._reachable_launchers())):
                self._lacks("ptrace")
            blind = self._context.gpus.absent and "gpu" not in self._said
            if blind and any(beat.cuda for beat in trainer.beats()):
                self._lacks("gpu")

    def _obey(self, attempt: Attempt, stop: Shutdown) -> int:
        """Kubernetes stops a sidecar as soon as the trainer has ended: say how it ended first."""
        if attempt.poll()[0] is Outcome.RUNNING:
            raise _Leave
        self._context.coordinator.stopping()
        stops, self._signals.stops = self._signals.stops, []
        limit = threading.Timer(LAST_LOOK_S, self._signals.note, stops[:1])
        limit.start()
        try:
            ending = attempt.watch()
        finally:
            limit.cancel()
            self._signals.stops[:0] = stops
            self._events.release()
        if ending.decision:
            return ending.decision.exit_code
        if ending.outcome is not Outcome.SUCCEEDED:
            raise _Leave
        return self._succeed(attempt)

    def _succeed(self, attempt: Attempt) -> int:
        number = self._trainer.stopped_by
        return 128 + number if number else super()._succeed(attempt)

    def _stop(self, stop: Shutdown, grace_s: float, *, in_full: bool = False) -> list[int]:
        self._log.flush()
        self._trainer.condemn(self._events.identity.attempt + 1, self._log.path, self._log.message)
        survivors = super()._stop(stop, grace_s, in_full=in_full)
        if not self._trainer.direct and self._trainer.running():
            self._events.emit(
                Event(
                    EventName.KILL_FAILED,
                    "the trainer is still running: its probe did not end it, and the sidecar can't"
                    " signal it without shareProcessNamespace and the same user",
                )
            )
        return survivors
