"""Watches one attempt until it succeeds, fails, hangs or is interrupted."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddpwatch import text
from ddpwatch.diagnose import blind_spots, hangs, policy
from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.diagnose.history import History
from ddpwatch.diagnose.policy import Due
from ddpwatch.diagnose.stall import Clock, Stall
from ddpwatch.diagnose.stragglers import Stragglers
from ddpwatch.model import (
    Action,
    Decision,
    Look,
    Notice,
    Outcome,
    RankSample,
    Snapshot,
    Tier,
    Verdict,
    Worker,
)
from ddpwatch.observe.capture import capture
from ddpwatch.observe.observer import Observer
from ddpwatch.report import incidents
from ddpwatch.watchdog.parts import Parts

TICK_S = 0.25
CRASH_SETTLE_S = 0.6
MOST_NATIVE = 4


@dataclass(frozen=True, slots=True)
class Ending:
    outcome: Outcome  # RUNNING if a signal or a verdict ended it
    decision: Decision | None = None


class Attempt:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._observer = Observer(parts.heartbeats, parts.reaper.parents)
        self._clock, self._history = Clock(time.monotonic()), History()
        self._stall, self._stragglers = Stall(parts.settings), Stragglers()
        self._next_chores = 0.0
        self.workers: list[Worker] = []
        self.ranks: tuple[RankSample, ...] = ()
        self.hung = False  # no rank would answer a signal

    def watch(self) -> Ending:
        parts = self._parts
        while not parts.signals.stops:
            outcome, self.workers = parts.job.poll()
            try:
                ending = self._tick(outcome)
            except Exception as error:
                parts.events.once(
                    "watchdog_error",
                    "error",
                    "ddpwatch met an error of its own; the job goes on:"
                    f" {text.redact(repr(error))}",
                )
                ending = None if outcome is Outcome.RUNNING else Ending(outcome)
            if ending:
                return ending
            parts.signals.sleep(TICK_S)
        return Ending(Outcome.RUNNING)

    def _tick(self, outcome: Outcome) -> Ending | None:
        snapshot = self._observe()
        if outcome is Outcome.FAILED:
            return self._crashed()
        # A launcher may leave its ranks running in the background.
        if outcome is Outcome.SUCCEEDED and not any(
            r.alive and r.distributed and r.ended_s is None for r in self.ranks
        ):
            return self._succeeded()
        if outcome is Outcome.REGROUP:
            return Ending(outcome)
        if overheating := self._chores(snapshot):
            return self._end_for(
                replace(self._evidence(final=True), overheating=overheating), "job_overheated"
            )

        pause = self._parts.snoozed() or hangs.paused(self.ranks)
        self._say(self._clock.set_pause(pause))
        look = policy.look(self.ranks)
        self._observer.ask(look)
        if pause:
            self._parts.board.show(snapshot, None, pause)
            return None
        verdict = diagnose(snapshot) if look and not self._observer.census.clash else None
        self._parts.board.show(snapshot, verdict, None)
        self.hung = policy.is_hung(verdict)
        if cleared := self._stall.clear(verdict, looking=bool(look)):
            self._say(cleared)
            self._parts.reporter.end_stall()
        self._say(self._stall.timeout_warning(verdict))
        due = self._stall.due(self._clock.time, verdict, self.ranks)
        return self._act(due, verdict) if due and verdict else None

    def _observe(self) -> Snapshot:
        gpus = self._parts.gpus.poll()
        self._clock.advance(time.monotonic())
        self.ranks = self._history.update(
            self._clock.time, self._observer.sample(self.workers, gpus)
        )
        versions = next(
            (dict(beat.versions) for beat in self._observer.beats() if beat.versions), {}
        )
        if driver := self._parts.gpus.driver:
            versions["driver"] = driver
        return Snapshot(self.ranks, gpus, versions)

    def _chores(self, snapshot: Snapshot) -> tuple[int, ...]:
        """What needs doing about once a second. Returns the GPUs to end the job for."""
        parts, now = self._parts, time.monotonic()
        for number in parts.signals.take_others():
            if number == signal.SIGTSTP:
                parts.reaper.suspend()
            else:
                parts.reaper.pass_on(number, self.workers, groups=number == signal.SIGWINCH)
        if now < self._next_chores:
            return ()
        self._next_chores = now + 0.9
        parts.reaper.collect_orphans(self.workers)
        for notice in blind_spots.find(
            self.ranks, snapshot.versions, clash=self._observer.census.clash
        ):
            parts.events.once(notice.event, notice.level, notice.message)
        if error := next((beat.error for beat in self._observer.beats() if beat.error), None):
            parts.events.once(
                "probe_error",
                "warning",
                f"the probe met an error, and may see less: {text.redact(error)}",
            )
        for notice in self._stragglers.update(self._clock.time, self.ranks, snapshot.gpus):
            self._say(notice)
        return parts.watch_gpus(self.ranks)

    def _say(self, notice: Notice | None) -> None:
        if notice:
            self._parts.events.notice(notice)

    def _evidence(self, *, final: bool, native: Sequence[int] = ()) -> Snapshot:
        """The last observation, with every stack and the GPUs' history."""
        self._parts.refresh_gpus()
        self._parts.watch_gpus(self.ranks)
        snapshot = self._observe()
        ranks = capture(self._observer, self.workers, snapshot.ranks, final=final, native=native)
        return replace(
            snapshot, ranks=tuple(map(incidents.scrub, ranks)), gpus=self._parts.gpus.evidence()
        )

    def _act(self, due: Due, verdict: Verdict) -> Ending | None:
        settings = self._parts.settings
        final = due is Due.END and settings.on_hang != "report"
        # Native frames take seconds and pause the rank, and a proof has no need of them.
        wanted = [*(verdict.culprits or verdict.suspects)[: MOST_NATIVE - 1], *verdict.waiting[:1]]
        snapshot = self._evidence(
            final=final, native=wanted if final and verdict.tier is not Tier.DEADLOCK else ()
        )
        confirmed = diagnose(snapshot)
        held_s = float("inf") if verdict.tier is Tier.DEADLOCK else 0.0
        if confirmed is None or policy.due(confirmed, snapshot.ranks, settings, held_s) < due:
            self._stall.postpone(self._clock.time)
            return None
        if final:
            self.hung = True
            return None if self._parts.signals.stops else self._end_for(snapshot, "hang_detected")
        self._stall.done(due, verdict)
        event, reason = (
            ("hang_detected", "--on-hang is report") if due is Due.END else ("stall_detected", "")
        )
        self._report(event, confirmed, snapshot, Decision(Action.REPORT, reason))
        return None

    def _succeeded(self) -> Ending:
        census = self._observer.census
        silent = [rank for rank, process in census.ranks.items() if process.beat is None]
        # A shell that outlives its ranks stands in for them, and has no probe.
        if silent and census.reporters < len(census.ranks):
            notice = blind_spots.never_reported(silent)
            self._parts.events.once(notice.event, notice.level, notice.message)
        return Ending(Outcome.SUCCEEDED)

    def _crashed(self) -> Ending | None:
        # The first to exit may be a victim of a rank that is still on its way out.
        self._observer.ask(Look.OPS)
        deadline = time.monotonic() + CRASH_SETTLE_S
        while any(rank.alive for rank in self.ranks) and time.monotonic() < deadline:
            self._parts.signals.sleep(0.1)
            self.workers = self._parts.job.poll()[1]
            self._observe()
        if self._parts.signals.stops:
            return None  # a scheduler signals the ranks and us together
        return self._end_for(replace(self._evidence(final=True), failed=True), "rank_crashed")

    def _end_for(self, snapshot: Snapshot, event: str) -> Ending:
        verdict = diagnose(snapshot)
        assert verdict
        decision = self._parts.restarts.decide(verdict, snapshot)
        self._report(event, verdict, snapshot, decision)
        return Ending(Outcome.RUNNING, decision)

    def _report(self, event: str, verdict: Verdict, snapshot: Snapshot, decision: Decision) -> None:
        environment = next((b.environment for b in self._observer.beats() if b.environment), {})
        self._parts.reporter.report(event, verdict, snapshot, decision, environment)
