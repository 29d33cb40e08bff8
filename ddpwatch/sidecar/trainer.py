"""Finds the trainer among the Pythons that report into a sidecar's folder, and follows it."""

import re
import signal
import time
from collections import deque
from pathlib import Path

from ddpwatch.model import DetailLevel, Exit, Outcome, Worker
from ddpwatch.observe import procfs
from ddpwatch.observe.heartbeats import Heartbeat, ProcessId
from ddpwatch.sidecar import process_tree
from ddpwatch.sidecar.probe_dir import ProbeDir, runs_here
from ddpwatch.sidecar.relay import Relay

MAX_SWEPT = 200  # in one look
_SIGNALLED = re.compile(r"SignalException: Process \d+ got signal: (\d{1,2})\b")


def _is_numbered(beat: Heartbeat) -> bool:
    spawned = beat.torch and beat.spawn_index is not None
    return spawned or (beat.rank, beat.env_local_rank) != (None, None)


def _may_train(beat: Heartbeat) -> bool:
    """Some operators set RANK for the whole container, so alone it proves nothing."""
    return bool(beat.steps or beat.heartbeats) or (beat.torch and beat.env_rank is not None)


def _stop_signal(beat: Heartbeat | None) -> int | None:
    """The signal by which somebody told a launcher to stop, as when its pod is deleted."""
    failure = beat.failure if beat else None
    if failure and failure.type == "KeyboardInterrupt":
        return signal.SIGINT
    match = _SIGNALLED.match(f"{failure.type}: {failure.message}") if failure else None
    return int(match[1]) if match else None


class Trainer:
    """One life of the trainer at a time: its ranks, what started them, and all below those."""

    def __init__(self, volume: ProbeDir, folder: Path) -> None:
        self._volume, self._folder = volume, folder
        self.launchers: list[ProcessId] = []  # the outermost Pythons
        self.wrappers: set[ProcessId] = set()  # shells and the like, above them
        self.direct = self.seen = True  # see Claim
        self.stopped_by: int | None = None
        self._known: set[ProcessId] = set()
        self._over: deque[ProcessId] = deque(maxlen=100)  # launchers of earlier lives
        self._codes: dict[ProcessId, int | None] = {}  # of the launchers that have gone
        self._relay = Relay(volume)
        self._ending = False

    def find(self) -> bool:
        """Take in newcomers. Whether there is a trainer."""
        volume = self._volume
        reported, present = volume.scan()
        live = {sender for sender in present if volume.claim(sender) and volume.alive(sender)}
        beats = {sender: beat for sender in live & reported if (beat := volume.read(sender))}
        for sender in sorted(present - live, reverse=True)[:MAX_SWEPT]:
            if beat := self._last_words(sender):
                beats[sender] = beat
            elif not self._may_be_starting(sender):
                volume.forget(sender)
        for sender, beat in sorted(beats.items()):
            job = ProcessId.parse(beat.job)
            is_rank = _is_numbered(beat) or (_may_train(beat) and not self.launchers)
            if is_rank and sender not in volume.admitted and job not in self._over:
                self._adopt(sender, job)
        volume.admitted.update(s for s, beat in beats.items() if self._is_below(s, beat))
        return bool(self.launchers)

    def _last_words(self, sender: ProcessId) -> Heartbeat | None:
        """A rank can fail before it is first seen. With no lock, it must be beyond a signal."""
        beat = self._volume.read(sender)
        job = ProcessId.parse(beat.job) if beat else None
        if not (beat and job and self._volume.alive(job)):
            return None
        if self._reaches(job) and runs_here(sender):
            return None
        return beat if _is_numbered(beat) or job in self.launchers else None

    def _may_be_starting(self, sender: ProcessId) -> bool:
        """A probe makes its first file a moment before it takes its lock."""
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - sender.started * procfs.TICK_S
        return sender not in self._volume.claims and (0 <= age_s < 60 or runs_here(sender))

    def _reaches(self, sender: ProcessId) -> bool:
        return self._volume.claims[sender].direct

    def _adopt(self, rank: ProcessId, job: ProcessId | None) -> None:
        volume = self._volume
        start = rank if volume.alive(rank) else job
        if start is None or start not in volume.claims:
            return
        claim = volume.claims[start]
        if not self.launchers:
            self.direct, self.seen = claim.direct, claim.seen
            volume.proc = procfs.LOCAL if claim.direct else self._relay
        if claim.direct != self.direct:
            return
        if self.direct:
            line = process_tree.lineage(start, volume.claims, self._folder)
        else:
            line = [start, job] if job and volume.alive(job) else [start]
        pythons = [process for process in line if process in volume.claims]
        if not (volume.admitted & set(line) or job in self.launchers):
            self.launchers.append(pythons[-1])
            self.wrappers.update(line[line.index(pythons[-1]) + 1 :])
            names = [str(launcher) for launcher in self.launchers]
            volume.tell(launchers=names, deputies=[] if self.direct else names)
        volume.admitted.update(pythons, [rank])

    def _is_below(self, sender: ProcessId, beat: Heartbeat) -> bool:
        if sender in self._volume.claims and self._reaches(sender) != self.direct:
            return False
        above = procfs.LOCAL.ancestors(sender.pid) if self.direct else ()
        named = ProcessId.parse(beat.job) in self.launchers
        return named or any(launcher.pid in above for launcher in self.launchers)

    def running(self) -> list[ProcessId]:
        return [launcher for launcher in self.launchers if self._volume.alive(launcher)]

    def poll(self) -> tuple[Outcome, list[Worker]]:
        volume = self._volume
        # The next life may begin before this one has been reported.
        if self.running() and not self._ending:
            self.find()
        else:
            volume.scan()
        running = self.running()
        if not self.direct:
            self._relay.refresh(time.monotonic(), running)
        for launcher in set(self.launchers) - {*running, *self._codes}:
            self._codes[launcher] = self._exit_code(launcher)
        workers = [Worker(p.pid, None, self._codes.get(p)) for p in self.launchers]
        if running:
            return Outcome.RUNNING, workers
        if not self._ending:  # a shell that goes on to other work is left to it
            self.wrappers, self._known = set(), set()
        well = self.stopped_by or all(worker.exit_code == Exit.SUCCESS for worker in workers)
        return Outcome.SUCCEEDED if well else Outcome.FAILED, workers

    def _exit_code(self, launcher: ProcessId) -> int | None:
        """Only its parent is told the code, so go by its last report. None if it was killed."""
        beat = self._volume.read(launcher)
        if beat and beat.ended_s is not None:
            self.stopped_by = self.stopped_by or _stop_signal(beat)
            return beat.exit_code or 0
        if beat and not self._volume.is_full():
            return None
        # Its last report is lost, which is no evidence of a crash.
        return next((other.exit_code for other in self.beats() if other.exit_code), 0)

    def parents(self) -> dict[int, int]:
        """The parent of every live process of this life."""
        if not self.launchers:
            return {}
        probed = {sender for sender in self._volume.admitted if sender in self._volume.claims}
        jobs = {str(launcher) for launcher in self.launchers}
        found = process_tree.members(self._volume.proc, self._known | self.wrappers | probed, jobs)
        self._known = set(found)  # so that one whose parent dies is not lost
        return {process.pid: parent for process, parent in found.items()}

    def starters(self) -> set[int]:
        beats = {launcher: self._volume.read(launcher) for launcher in self.launchers}
        idle = {p for p, b in beats.items() if b and b.rank is None and not b.steps + b.heartbeats}
        return {process.pid for process in idle | self.wrappers}

    def beats(self) -> list[Heartbeat]:
        return [beat for sender in self._volume.admitted if (beat := self._volume.read(sender))]

    def condemn(self, next_attempt: int, termination_log: str, verdict: str) -> None:
        """Put the end on record: deputies carry it out, and a sidecar after us would finish it."""
        self._ending = True
        if not self.direct and not self.running():  # what a dead launcher left must end itself
            self._volume.tell(deputies=sorted(map(str, self._volume.admitted)))
        self._volume.tell(
            ending=True, attempt=next_attempt, termination_log=termination_log, verdict=verdict
        )

    def kill(self) -> None:
        self._volume.tell(kill=True)

    def release(self, next_attempt: int) -> None:
        """Let go of this life. Whatever it left running is nobody's."""
        volume = self._volume
        self._over.extend(s for s in self.launchers if not volume.alive(s))
        for sender in list(volume.admitted):
            if not volume.alive(sender):
                volume.forget(sender)
        volume.admitted.clear()
        self.launchers, self.wrappers, self._known, self._codes = [], set(), set(), {}
        self._ending, self.stopped_by = False, None
        volume.tell(
            launchers=[], deputies=[], ending=False, kill=False, verdict="", attempt=next_attempt
        )
        volume.ask(DetailLevel.STATUS, [], 0, final=False)
