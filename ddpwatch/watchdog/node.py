"""This node's ranks during one attempt: observes them, and gathers their evidence."""

import signal
import time
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose import blind_spots, node_summary
from ddpwatch.diagnose.gate import grace
from ddpwatch.diagnose.history import RankHistory
from ddpwatch.diagnose.stall import Clock
from ddpwatch.model import (
    Decision,
    DetailLevel,
    Event,
    EventName,
    Outcome,
    RankSample,
    Snapshot,
    Verdict,
    Worker,
)
from ddpwatch.model.nodes import NodeSummary, SnapshotRequest
from ddpwatch.observe.capture import capture
from ddpwatch.observe.observer import Observer
from ddpwatch.report.incidents import incident_file
from ddpwatch.watchdog import errors
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained

CRASH_SETTLE_S = 0.6
LOST_POLLS = 20


class Node:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.observer = Observer(context.heartbeats, context.reaper.parents)
        self.clock, self._history = Clock(time.monotonic()), RankHistory()
        self._next_chores, self._failed_polls = 0.0, 0
        self._overheating: tuple[int, ...] = ()
        self.workers: list[Worker] = []
        self.snapshot = Snapshot(())
        self.summary = NodeSummary()
        self.stood_at: set[grace.Place] = set()  # where threads have been in the present stall
        self.judged: tuple[RankSample, ...] = ()  # the ranks in the last evidence
        self.evidence_at = 0.0  # when the last evidence was sampled; its stacks came later

    @property
    def ranks(self) -> tuple[RankSample, ...]:
        return self.snapshot.ranks

    def poll(self) -> tuple[Outcome, list[Worker]]:
        context = self._context
        with contained(context.events):
            outcome, self.workers = context.job.poll()
            self._failed_polls = 0
            return outcome, self.workers
        self._failed_polls += 1
        outcome, self.workers = errors.poll(self.workers)
        lost = outcome is Outcome.RUNNING and self._failed_polls >= LOST_POLLS
        # With every process gone and no exit code to be had, it can't be called a success.
        return Outcome.FAILED if lost and not context.reaper.members() else outcome, self.workers

    def pass_signals_on(self) -> None:
        context = self._context
        for number in context.signals.take_others():
            with contained(context.events):
                if number == signal.SIGTSTP:
                    context.reaper.suspend()
                else:
                    context.reaper.pass_on(number, self.workers, groups=number == signal.SIGWINCH)

    def update(self, outcome: Outcome) -> None:
        self.observe()
        if outcome is not Outcome.FAILED:
            with contained(self._context.events):
                self._chores()
        self._note_places(training=outcome is not Outcome.FAILED)
        # A launcher may leave its ranks running in the background.
        if outcome is Outcome.SUCCEEDED and any(
            r.alive and r.distributed and r.ended_s is None for r in self.ranks
        ):
            outcome = Outcome.RUNNING
        summary = node_summary.take(self.ranks)
        self.summary = replace(
            summary,
            outcome=outcome,
            pause=self._context.snoozed() or summary.pause,
            overheating=bool(self._overheating),
            clash=self.observer.process_table.clash,
        )

    def direct(self, look: DetailLevel, pause: str | None) -> None:
        self.say(self.clock.set_pause(pause))
        self.observer.ask(look)
        if not look:
            self.stood_at.clear()

    def say(self, event: Event | None) -> None:
        if event:
            with contained(self._context.events):
                self._context.events.emit(event)
                if event.name is EventName.STALL_CLEARED:
                    self._context.reporter.end_stall()

    def report(
        self,
        name: EventName,
        verdict: Verdict,
        snapshot: Snapshot,
        decision: Decision,
        leader: str | None = None,
    ) -> None:
        with contained(self._context.events):  # the decision stands, and has spent its restart
            environment = next((b.environment for b in self.observer.beats() if b.environment), {})
            self._context.reporter.report(name, verdict, snapshot, decision, environment, leader)

    def evidence(self, ask: SnapshotRequest) -> Snapshot:
        """A new observation, with every stack and the GPUs' history."""
        context = self._context
        if ask.failed:
            self._settle()
        with contained(context.events):
            context.refresh_gpus()
            context.watch_gpus(self.ranks)
        self.observe()
        self.evidence_at = time.monotonic()
        ranks = capture(self.observer, self.workers, self.ranks, final=ask.final, native=ask.native)
        if not ask.failed:
            self.observe()
            now = {rank.pid: rank for rank in self.ranks}
            ranks = [_unless_moved(rank, now.get(rank.pid)) for rank in ranks]
        self.judged = self.ranks
        if ask.failed:  # nothing says that the others hang where they were
            self.stood_at.clear()
        self._note_places(training=not ask.failed)
        overheating = () if ask.failed else self._overheating
        return replace(
            self.snapshot,
            ranks=tuple(map(incident_file.scrub, ranks)),
            gpus=tuple(
                replace(gpu, overheating=True) if gpu.index in overheating else gpu
                for gpu in context.gpus.evidence()
            ),
            failed=ask.failed,
            overheating=overheating,
        )

    def _note_places(self, *, training: bool) -> None:
        for rank in (rank for rank in self.ranks if rank.activity or not training):
            among = (thread for thread in rank.threads if training or not thread.training)
            self.stood_at.update(grace.places_of(rank, among))

    def name_the_unheard(self) -> None:
        """For a job that ended before its blind spots would have been noticed."""
        self._say_blind_spots()
        process_table = self.observer.process_table
        silent = [rank for rank, process in process_table.ranks.items() if process.beat is None]
        # A shell that outlives its ranks stands in for them, and has no probe.
        if silent and process_table.reporters < len(process_table.ranks):
            event = blind_spots.never_reported(silent, self._context.heartbeats.full())
            self._context.events.once(event)

    def observe(self) -> None:
        gpus = self._context.gpus.poll()
        self.clock.advance(time.monotonic())
        ranks = self._history.update(self.clock.time, self.observer.sample(self.workers, gpus))
        versions = next((dict(b.versions) for b in self.observer.beats() if b.versions), {})
        if driver := self._context.gpus.driver:
            versions["driver"] = driver
        self.snapshot = Snapshot(ranks, gpus, versions)
        self._context.watched.update({rank.pid: rank.rank for rank in ranks if rank.reporting})

    def _settle(self) -> None:
        """The first rank to exit may be a victim of one that is still on its way out."""
        self.observer.ask(DetailLevel.OPS)
        deadline = time.monotonic() + CRASH_SETTLE_S
        while time.monotonic() < deadline and any(
            rank.alive and not rank.raised_fatally for rank in self.ranks
        ):
            self._context.signals.sleep(0.04)
            self.poll()
            self.observe()

    def _say_blind_spots(self) -> None:
        context, clash = self._context, self.observer.process_table.clash
        versions, full = self.snapshot.versions, context.heartbeats.full()
        events = list(blind_spots.find(self.ranks, versions, clash=clash, full=full))
        # A sidecar says that it has no readings at all, with a fix of its own.
        if context.gpus.ready and not (context.gpus.absent and context.gpus_are_the_trainers):
            events += filter(None, [blind_spots.unread_gpus(self.ranks, context.gpus.poll())])
        for event in events:
            context.events.once(event)

    def _chores(self) -> None:
        """What needs doing about once a second."""
        context, now = self._context, time.monotonic()
        if now < self._next_chores:
            return
        self._next_chores = now + 0.9
        context.reaper.collect_orphans(self.workers)
        context.heartbeats.make_room()
        self._say_blind_spots()
        if error := next((beat.error for beat in self.observer.beats() if beat.error), None):
            context.events.once(
                Event(
                    EventName.PROBE_ERROR,
                    f"the probe met an error, and may see less: {text.redact(error)}",
                )
            )
        self._overheating = context.watch_gpus(self.ranks)


def _unless_moved(captured: RankSample, now: RankSample | None) -> RankSample:
    """Taking stacks can take seconds. A rank that went on meanwhile must not be ended as hung."""
    if now is None or not (
        now.paused or (now.steps, now.heartbeats) != (captured.steps, captured.heartbeats)
    ):
        return captured
    return replace(now, threads=now.threads or captured.threads, children=captured.children)
