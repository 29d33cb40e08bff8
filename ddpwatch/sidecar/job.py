"""The sidecar's Job, Signals and Reaper, for a trainer that somebody else starts."""

import contextlib
import signal
import time
from collections.abc import Callable, Collection

import psutil

from ddpwatch.jobs import reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Outcome, Verdict, Worker
from ddpwatch.sidecar.trainer import Trainer

PROXY_KILL_S = 8.0  # for a launcher's probe to end the trainer


class SidecarJob:
    signal_grace_s = 30.0  # torchrun's
    max_restarts = None
    rendezvous = None

    def __init__(self, trainer: Trainer, on_poll: Callable[[], None]) -> None:
        self._trainer = trainer
        self._on_poll = on_poll

    def start(self, attempt: int) -> None:
        """It is running already."""

    def poll(self) -> tuple[Outcome, list[Worker]]:
        self._on_poll()
        return self._trainer.poll()

    def note_ending(self, verdict: Verdict | None) -> None:
        """Only torchrun's callers expect more than an exit code."""

    def release(self) -> None:
        """Its parent reaps it."""


class OwnSignals(Signals):
    def take_others(self) -> list[int]:
        """A signal to the sidecar is not one to the trainer."""
        self._others.clear()
        return []


class TrainerReaper(reaper.Reaper):
    """Sends no signal until a verdict ends the trainer, and none to a pid of another namespace."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self._trainer = trainer
        self._held: Collection[int] | None = None  # None unless the trainer is being ended

    def parents(self) -> dict[int, int]:
        return dict(self._trainer.parents())

    def members(self) -> dict[psutil.Process, int]:
        processes: dict[int, psutil.Process] = {}
        for pid in self.parents() if self._trainer.direct else ():
            with contextlib.suppress(psutil.Error):
                processes[pid] = psutil.Process(pid)
        # Asked again, since a pid may have been reused before psutil noted whose it was.
        parents = self.parents() if processes else {}
        return {processes[pid]: parents[pid] for pid in processes.keys() & parents.keys()}

    def terminate(self) -> None:
        """Launchers stay stopped until they are killed, so that none restarts a rank or exits 0."""
        self._held = self._trainer.starters()
        members = self.members()
        reaper.send(members, signal.SIGSTOP)
        for number in (signal.SIGTERM, signal.SIGCONT):
            reaper.send([p for p in members if p.pid not in self._held], number)

    def wait(self, limit_s: float, give_up: Callable[[], bool] = lambda: False) -> bool:
        deadline = time.monotonic() + limit_s
        while self.parents().keys() - set(self._held or ()):
            if time.monotonic() >= deadline or give_up():
                return False
            time.sleep(0.03)
            self._trainer.poll()
        return True

    def kill(self, give_up: Callable[[], bool]) -> list[int]:
        ending = self._held is not None
        self._held = None
        if not ending:
            return []
        if self._trainer.direct:
            return super().kill(give_up)
        self._trainer.kill()
        self.wait(PROXY_KILL_S, give_up)
        return []
