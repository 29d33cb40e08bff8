"""The observe step: this node's ranks during one attempt, and their evidence."""

import os
import signal
import time
from dataclasses import replace

from ddpwatch import text
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.diagnose.alarms import blind_spots, ruin, waste
from ddpwatch.diagnose.decide.stall import Clock
from ddpwatch.diagnose.evidence import node_summary
from ddpwatch.diagnose.evidence.history import RankHistory
from ddpwatch.diagnose.gate import grace
from ddpwatch.model import (
    JOB_ALARMS,
    AlarmEvent,
    Decision,
    DetailLevel,
    Event,
    EventName,
    Outcome,
    RankSample,
    Ruin,
    Snapshot,
    Verdict,
    Worker,
)
from ddpwatch.model.links import LinkFault
from ddpwatch.model.nodes import Hold, NodeSummary, SnapshotRequest
from ddpwatch.observe.capture import capture
from ddpwatch.observe.heartbeats import Heartbeat
from ddpwatch.observe.observer import Observer
from ddpwatch.observe.processes.reach import Reach
from ddpwatch.probe.protocol import HoldRequest
from ddpwatch.report.incidents import incident_file
from ddpwatch.watchdog.causes import without_histories
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.job_view import Detection
from ddpwatch.watchdog.link_watch import LinkWatch

CRASH_SETTLE_S = 0.6
MAX_FAILED_POLLS = 20
HOLD_S = 3


class Node:
    """Used on the loop's thread. `snapshot` and `summary` are as of the last `update`."""

    def __init__(self, context: RunContext, target: Target) -> None:
        self._context = context
        self.target = target
        self._events = context.events
        self.observer = Observer(target.heartbeats, target.reaper.parents)
        self._reach = Reach(self.observer.process_table, target.reaper.parents)
        self.clock = Clock(time.monotonic())
        self._history = RankHistory()
        self._next_housekeeping = 0.0
        self._failed_polls = 0
        # The alarms set these two, if the settings say that the job must be ended for them.
        self.overheating: tuple[int, ...] = ()  # GPUs, by index
        self.ruin: Ruin | None = None
        self.cluster: ClusterClient | None = None  # once the job is known to have other nodes
        self._unsound: str | None = None
        self._hold: Hold | None = None
        self.links = LinkWatch(context.emit)
        self.workers: list[Worker] = []
        self.snapshot = Snapshot(())
        self.summary = NodeSummary()
        self.stood_at: set[grace.Place] = set()  # where threads have been in the present stall
        self.evidence_ranks: tuple[RankSample, ...] = ()
        self.evidence_at = 0.0  # when the last evidence was sampled; its stacks came later

    @property
    def ranks(self) -> tuple[RankSample, ...]:
        return self.snapshot.ranks

    @property
    def has_failed(self) -> bool:
        return self.summary.outcome is Outcome.FAILED

    def poll(self) -> Outcome:
        """Asks the launcher, or the kernel if the launcher raises."""
        with contained(self._events):
            outcome, self.workers = self.target.job.poll()
            self._failed_polls = 0
            return outcome
        self._failed_polls += 1
        self.workers = [_with_exit_code(worker) for worker in self.workers]
        codes = {worker.exit_code for worker in self.workers}
        if codes == {0}:
            return Outcome.SUCCEEDED
        # With every process gone and no exit code to be had, it can't be called a success.
        lost = self._failed_polls >= MAX_FAILED_POLLS and not self.target.reaper.members()
        return Outcome.FAILED if any(codes) or lost else Outcome.RUNNING

    def pass_signals_on(self) -> None:
        reaper = self.target.reaper
        for number in self._context.signals.take_others():
            with contained(self._events):
                if number == signal.SIGTSTP:
                    reaper.suspend()
                else:
                    reaper.pass_on(number, self.workers, groups=number == signal.SIGWINCH)

    def observe(self) -> None:
        monitor = self._context.gpus.monitor
        gpus = monitor.poll()
        self.clock.advance(time.monotonic())
        ranks = self._history.update(self.clock.time, self.observer.sample(self.workers, gpus))
        versions = next((dict(b.versions) for b in self.observer.beats() if b.versions), {})
        if monitor.driver:
            versions["driver"] = monitor.driver
        self.snapshot = Snapshot(ranks, gpus, versions)
        self._context.watched_ranks.update({r.pid: r.rank for r in ranks if r.reporting})

    def update(self, outcome: Outcome) -> None:
        self.observe()
        if outcome is not Outcome.FAILED:
            with contained(self._events):
                self._housekeeping()
        self._note_places(training=outcome is not Outcome.FAILED)
        # A launcher may leave its ranks running in the background.
        training = any(r.alive and r.distributed and r.ended_s is None for r in self.ranks)
        summary = node_summary.take(self.ranks)
        snooze_s = self._context.folder.snooze_left_s()
        held = sum(beat.held for beat in self.observer.beats())
        pause = f"{self._hold.reason}, so the ranks wait" if self._hold and held else summary.pause
        self.summary = replace(
            summary,
            hot=self._context.gpus.hot,
            steps=max((rank.steps or rank.heartbeats for rank in self.ranks), default=0),
            held=held,
            outcome=Outcome.RUNNING if outcome is Outcome.SUCCEEDED and training else outcome,
            pause=f"snoozed for {text.duration(snooze_s)}" if snooze_s > 0 else pause,
            overheating=bool(self.overheating),
            clash=self.observer.process_table.clash,
            weights=ruin.share(self.observer.weight_reports()),
            waste=waste.share(self.observer.waste_reports()),
            out_of_reach=self._reach.elsewhere is not None,
        )

    def bar_rescues(self, why: str | None) -> None:
        """Has the ranks refuse to save weights that may be ruined; with None, allows it again."""
        if why != self._unsound:
            self._unsound = why
            with contained(self._events):
                self.target.heartbeats.tell(unsound=why)

    def hold(self, hold: Hold | None) -> None:
        """The request lapses unless it is renewed, so it ends when the ticks do."""
        if hold or self._hold:
            asked: HoldRequest | None = None
            if hold:
                asked = {
                    "step": hold.step,
                    "whole": hold.whole,
                    "until": int(time.monotonic()) + HOLD_S,
                }
            self.target.heartbeats.tell(hold=asked)
        self._hold = hold

    def set_detail(self, detail: DetailLevel, pause: str | None) -> None:
        self._context.emit(self.clock.set_pause(pause))
        if self.clock.idle:
            self._history.start_afresh(self.clock.time)
        self.observer.ask(detail, usual_s=0 if pause else node_summary.usual_s(self.summary))
        if not detail:
            self.stood_at.clear()

    @property
    def steady(self) -> bool:
        """Says whether every rank moves as usual, and will send an alert if it stops."""
        return bool(self.ranks) and all(rank.steady and not rank.activity for rank in self.ranks)

    def training(self) -> tuple[dict[int, Heartbeat], list[int]]:
        """Returns the reports of the live ranks that have made progress, and their pids.

        A sidecar in another PID namespace gets no pids: it can't see the ranks' limits or files.
        """
        beats = {}
        pids = []
        for rank, process in self.observer.process_table.ranks.items():
            beat = process.beat
            if beat and (beat.steps or beat.heartbeats) and process.died_at is None:
                beats[rank] = beat
                pids.append(process.pid)
        return beats, pids if self.target.heartbeats.proc.local else []

    def evidence(self, request: SnapshotRequest) -> Snapshot:
        """Returns a new observation, with every stack and the GPUs' history."""
        failed = request.failed
        if failed:
            self._await_first_cause()
        with contained(self._events):
            self._context.gpus.check(self.ranks, fresh=True)
        links: tuple[LinkFault, ...] = ()
        with contained(self._events):
            links = self.links.evidence()
        self.observe()
        self.evidence_at = time.monotonic()
        ranks = capture(
            self.observer, self.workers, self.ranks, final=request.final, native=request.native
        )
        if failed:
            self.stood_at.clear()  # nothing says that the other ranks hang where they were
        else:
            self.observe()
            now = {rank.pid: rank for rank in self.ranks}
            ranks = [_unless_moved(rank, now.get(rank.pid)) for rank in ranks]
        self.evidence_ranks = self.ranks
        self._note_places(training=not failed)
        hot = () if failed else self.overheating
        gpus = self._context.gpus.monitor.evidence()
        return replace(
            self.snapshot,
            ranks=tuple(map(incident_file.scrub, ranks)),
            gpus=tuple(replace(gpu, overheating=True) if gpu.index in hot else gpu for gpu in gpus),
            failed=failed,
            overheating=hot,
            links=links,
        )

    def emit(self, event: Event) -> None:
        if event.name in JOB_ALARMS:  # another leader, or the next attempt, would find it again
            relayed = not isinstance(event, AlarmEvent)  # the store keeps no subclass
            self._events.once(AlarmEvent(event.name, event.message, event.fields, relayed=relayed))
            return
        self._context.emit(event)
        if event.name is EventName.STALL_CLEARED:
            self._context.reporter.end_stall()

    def report(self, found: Detection, decision: Decision) -> None:
        with contained(self._events):  # the decision stands, and has spent its restart
            variables = next((b.environment for b in self.observer.beats() if b.environment), {})
            self._context.reporter.report(
                found.name,
                found.verdict,
                without_histories(found.snapshot),
                decision,
                variables,
                found.leader,
                self._context.at_risk,
            )

    def show(self, verdict: Verdict | None, pause: str | None) -> None:
        context = self._context
        context.longest_stall_s = max(context.longest_stall_s, verdict.stalled_s if verdict else 0)
        context.publisher.show(self.snapshot, verdict, pause)

    def _note_places(self, *, training: bool) -> None:
        for rank in (rank for rank in self.ranks if rank.activity or not training):
            among = (thread for thread in rank.threads if training or not thread.training)
            self.stood_at.update(grace.places_of(rank, among))

    def _await_first_cause(self) -> None:
        """The first rank to exit may be a victim of one that is still on its way out."""
        self.observer.ask(DetailLevel.OPS)
        deadline = time.monotonic() + CRASH_SETTLE_S
        while time.monotonic() < deadline and any(
            r.alive and not r.raised_fatally for r in self.ranks
        ):
            self._context.signals.sleep(0.04)
            self.poll()
            self.observe()

    def _housekeeping(self) -> None:
        """About once a second."""
        if (now := time.monotonic()) < self._next_housekeeping:
            return
        self._next_housekeeping = now + 0.9
        self.target.reaper.collect_orphans(self.workers)
        self.target.heartbeats.make_room()
        if self._context.mode is Mode.COMMAND:
            stalled = any(rank.activity for rank in self.ranks)
            if far := self._reach.update(now, self.workers[0].pid, stalled=stalled):
                self._events.once(blind_spots.out_of_reach(far.reason, far.remedy))


def _with_exit_code(worker: Worker) -> Worker:
    try:
        found = os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return worker
    if found is None or worker.exit_code is not None:
        return worker
    return replace(
        worker, exit_code=found.si_status * (1 if found.si_code == os.CLD_EXITED else -1)
    )


def _unless_moved(captured: RankSample, now: RankSample | None) -> RankSample:
    """Taking stacks can take seconds. A rank that went on meanwhile must not be ended as hung."""
    if now and (now.paused or (now.steps, now.heartbeats) != (captured.steps, captured.heartbeats)):
        return replace(now, threads=now.threads or captured.threads, children=captured.children)
    return captured
