"""Finds the trainer among the Pythons that report into a sidecar's folder, and follows it."""

import re
import signal
import time
from collections import deque
from pathlib import Path

from ddpwatch.model import DetailLevel, Exit, Outcome, Worker
from ddpwatch.observe.heartbeats import Heartbeat, ProcessId
from ddpwatch.observe.processes import procfs
from ddpwatch.sidecar import process_tree
from ddpwatch.sidecar.probe_dir import ProbeDir, runs_here
from ddpwatch.sidecar.relay import Relay

MAX_SWEPT = 200  # dead senders that one call of `find` clears away
_SIGNALLED = re.compile(r"SignalException: Process \d+ got signal: (\d{1,2})\b")


def _has_rank(beat: Heartbeat) -> bool:
    spawned = beat.torch and beat.spawn_index is not None
    return spawned or (beat.rank, beat.env_local_rank) != (None, None)


def _may_train(beat: Heartbeat) -> bool:
    """Some operators set RANK for the whole container, so alone it proves nothing."""
    return bool(beat.steps or beat.heartbeats) or (beat.torch and beat.env_rank is not None)


def _stop_signal(beat: Heartbeat | None) -> int | None:
    """Returns the signal by which somebody told a launcher to stop, as when its pod is deleted."""
    failure = beat.failure if beat else None
    if failure and failure.type == "KeyboardInterrupt":
        return signal.SIGINT
    match = _SIGNALLED.match(f"{failure.type}: {failure.message}") if failure else None
    return int(match[1]) if match else None


class Trainer:
    """Tracks one attempt at a time: its ranks, their launchers, and all their descendants.

    It is called on the loop's thread. It admits a sender only if a lock vouches for that sender or
    for its launcher.
    """

    def __init__(self, probe_dir: ProbeDir, folder: Path) -> None:
        self._probe_dir = probe_dir
        self._folder = folder
        self.launchers: list[ProcessId] = []  # the outermost Pythons
        self.wrappers: set[ProcessId] = set()  # shells and the like, above them
        self.direct = self.seen = True  # see Claim
        self.stopped_by: int | None = None
        self._known: set[ProcessId] = set()
        self._past_launchers: deque[ProcessId] = deque(maxlen=100)
        self._codes: dict[ProcessId, int | None] = {}  # of the launchers that have gone
        self._relay = Relay(probe_dir)
        self._ending = False

    def find(self) -> bool:
        """Admits new senders that belong to the trainer. True if there is a trainer."""
        probe_dir = self._probe_dir
        reported, present = probe_dir.scan()
        live = {sender for sender in present if probe_dir.claim(sender) and probe_dir.alive(sender)}
        beats = {sender: beat for sender in live & reported if (beat := probe_dir.read(sender))}
        for sender in sorted(present - live, reverse=True)[:MAX_SWEPT]:
            if beat := self._final_heartbeat(sender):
                beats[sender] = beat
            elif not self._may_be_starting(sender):
                probe_dir.forget(sender)
        for sender, beat in sorted(beats.items()):
            job = ProcessId.parse(beat.job)
            is_rank = _has_rank(beat) or (_may_train(beat) and not self.launchers)
            if is_rank and sender not in probe_dir.admitted and job not in self._past_launchers:
                self._adopt(sender, job)
        probe_dir.admitted.update(s for s, beat in beats.items() if self._is_below(s, beat))
        return bool(self.launchers)

    def _final_heartbeat(self, sender: ProcessId) -> Heartbeat | None:
        """Returns the heartbeat of a rank that died before it was first seen.

        No lock vouches for it, so it is refused if its pid is a live process that we could signal.
        """
        beat = self._probe_dir.read(sender)
        job = ProcessId.parse(beat.job) if beat else None
        if not (beat and job and self._probe_dir.alive(job)):
            return None
        if self._is_direct(job) and runs_here(sender):
            return None
        return beat if _has_rank(beat) or job in self.launchers else None

    def _may_be_starting(self, sender: ProcessId) -> bool:
        """A probe makes its first file a moment before it takes its lock."""
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - sender.started * procfs.TICK_S
        return sender not in self._probe_dir.claims and (0 <= age_s < 60 or runs_here(sender))

    def _is_direct(self, sender: ProcessId) -> bool:
        return self._probe_dir.claims[sender].direct

    def _adopt(self, rank: ProcessId, job: ProcessId | None) -> None:
        probe_dir = self._probe_dir
        start = rank if probe_dir.alive(rank) else job
        if start is None or start not in probe_dir.claims:
            return
        claim = probe_dir.claims[start]
        if not self.launchers:
            self.direct = claim.direct
            self.seen = claim.seen
            probe_dir.proc = procfs.LOCAL if claim.direct else self._relay
        if claim.direct != self.direct:
            return
        if self.direct:
            lineage = process_tree.lineage(start, probe_dir.claims, self._folder)
        else:
            lineage = [start, job] if job and probe_dir.alive(job) else [start]
        pythons = [process for process in lineage if process in probe_dir.claims]
        if not (probe_dir.admitted & set(lineage) or job in self.launchers):
            self.launchers.append(pythons[-1])
            self.wrappers.update(lineage[lineage.index(pythons[-1]) + 1 :])
            names = [str(launcher) for launcher in self.launchers]
            probe_dir.tell(launchers=names, deputies=[] if self.direct else names)
        probe_dir.admitted.update(pythons, [rank])

    def _is_below(self, sender: ProcessId, beat: Heartbeat) -> bool:
        if sender in self._probe_dir.claims and self._is_direct(sender) != self.direct:
            return False
        above = procfs.LOCAL.ancestors(sender.pid) if self.direct else ()
        named = ProcessId.parse(beat.job) in self.launchers
        return named or any(launcher.pid in above for launcher in self.launchers)

    def running(self) -> list[ProcessId]:
        return [launcher for launcher in self.launchers if self._probe_dir.alive(launcher)]

    def poll(self) -> tuple[Outcome, list[Worker]]:
        probe_dir = self._probe_dir
        # The next attempt may begin before this one has been reported.
        if self.running() and not self._ending:
            self.find()
        else:
            probe_dir.scan()
        running = self.running()
        if not self.direct:
            self._relay.refresh(time.monotonic(), running)
        for launcher in set(self.launchers) - {*running, *self._codes}:
            self._codes[launcher] = self._exit_code(launcher)
        workers = [Worker(p.pid, None, self._codes.get(p)) for p in self.launchers]
        if running:
            return Outcome.RUNNING, workers
        if not self._ending:  # a shell that goes on to other work is left to it
            self.wrappers = set()
            self._known = set()
        succeeded = self.stopped_by or all(worker.exit_code == Exit.SUCCESS for worker in workers)
        return Outcome.SUCCEEDED if succeeded else Outcome.FAILED, workers

    def _exit_code(self, launcher: ProcessId) -> int | None:
        """Reads its last heartbeat, since only its parent gets the code. A killed one has None."""
        beat = self._probe_dir.read(launcher)
        if beat and beat.ended_s is not None:
            self.stopped_by = self.stopped_by or _stop_signal(beat)
            return beat.exit_code or 0
        if beat and not self._probe_dir.is_full():
            return None
        # Its last report is lost, which is no evidence of a crash.
        return next((other.exit_code for other in self.beats() if other.exit_code), 0)

    def parents(self) -> dict[int, int]:
        """Returns the parent of every live process of this attempt."""
        if not self.launchers:
            return {}
        probed = {sender for sender in self._probe_dir.admitted if sender in self._probe_dir.claims}
        jobs = {str(launcher) for launcher in self.launchers}
        known = self._known | self.wrappers | probed
        found = process_tree.members(self._probe_dir.proc, known, jobs)
        self._known = set(found)  # so that one whose parent dies is not lost
        return {process.pid: parent for process, parent in found.items()}

    def starters(self) -> set[int]:
        beats = {launcher: self._probe_dir.read(launcher) for launcher in self.launchers}
        idle = {p for p, b in beats.items() if b and b.rank is None and not b.steps + b.heartbeats}
        return {process.pid for process in idle | self.wrappers}

    def beats(self) -> list[Heartbeat]:
        return list(filter(None, map(self._probe_dir.read, self._probe_dir.admitted)))

    def condemn(self, next_attempt: int, termination_log: str, verdict: str) -> None:
        """Writes the order to stop. Proxies carry it out, and a restarted sidecar resumes it."""
        self._ending = True
        if not self.direct and not self.running():  # no launcher is left to stop the ranks
            self._probe_dir.tell(deputies=sorted(map(str, self._probe_dir.admitted)))
        self._probe_dir.tell(
            ending=True, attempt=next_attempt, termination_log=termination_log, verdict=verdict
        )

    def kill(self) -> None:
        self._probe_dir.tell(kill=True)

    def release(self, next_attempt: int) -> None:
        """Forgets this attempt. Any process that it left running is no longer watched."""
        probe_dir = self._probe_dir
        self._past_launchers.extend(s for s in self.launchers if not probe_dir.alive(s))
        for sender in list(probe_dir.admitted):
            if not probe_dir.alive(sender):
                probe_dir.forget(sender)
        probe_dir.admitted.clear()
        self.launchers = []
        self.wrappers = set()
        self._known = set()
        self._codes = {}
        self._ending = False
        self.stopped_by = None
        probe_dir.tell(
            launchers=[], deputies=[], ending=False, kill=False, verdict="", attempt=next_attempt
        )
        probe_dir.ask(DetailLevel.STATUS, [], 0, final=False)
