"""Asks this node's ranks for rescues, logs what came of them, and follows their checkpoints."""

import contextlib
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from ddpwatch import text
from ddpwatch.background import call_with_deadline
from ddpwatch.diagnose.checkpoints import CheckpointHistory
from ddpwatch.model import (
    CheckpointUse,
    Event,
    EventName,
    RescueOutcome,
    RescueReport,
    RescueResult,
    State,
    Tier,
    UsageError,
    Verdict,
)
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.node import Node

FILE = "rescue.pt"
PERIOD_S, MAX_COST = 600.0, 0.008
FAULT_LIMIT_S, SIGNAL_LIMIT_S = 60.0, 20.0  # a scheduler may kill 30 s after its signal
START_LIMIT_S = 2.0  # for a rank to take a request up
MAX_RANKS_ASKED = 3
DISK_TIMEOUT_S = 10.0


def check_folder(folder: Path) -> None:
    """Before any rank starts."""
    path = folder / FILE
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"--rescue: can't write to {str(folder)!r} ({error.strerror}); choose another folder"
        ) from None
    if os.path.lexists(path) and not (path.is_file() and zipfile.is_zipfile(path)):
        raise UsageError(
            f"--rescue: {str(path)!r} is damaged or unreadable. It is kept; move it away to go on"
            " without it"
        )


class Rescues:
    """Lasts for the run, on the loop's thread. Only `save_now` waits, and never past its limit."""

    def __init__(self, context: RunContext, target: Target) -> None:
        self._context, self._heartbeats, settings = context, target.heartbeats, context.settings
        sidecar, self._history = context.mode is Mode.SIDECAR, CheckpointHistory()
        # Without --rescue, resume() saves for this run only; under a sidecar, beside the reports.
        self._temporary = (
            target.heartbeats.reports / "rescue" if sidecar else context.folder.path / "rescue"
        )
        self._folder = settings.rescue.absolute() if settings.rescue else self._temporary
        if settings.rescue and not sidecar:
            check_folder(self._folder)
        self._request: dict[str, object] = {
            "dir": None if sidecar and not settings.rescue else str(self._folder),
            "dir_given": bool(settings.rescue),
            "cuda": settings.rescue_cuda,
            "restart_args": settings.restart_args,
        }
        self._asked = self._reached = 0  # the last request; the last attempt's furthest step
        self._seen: dict[ProcessId, int] = {}
        self._said: set[object] = set()
        self._period_s = PERIOD_S if settings.rescue_every_s is None else settings.rescue_every_s
        self._due_at = self._save_due_by = 0.0
        self._latest: RescueOutcome | None = None
        self._is_ours = self._stopping = False
        self._tell()
        context.on_close(self._close)

    def _tell(self, **changes: object) -> None:
        self._request.update(changes)
        with contextlib.suppress(OSError):  # the folder is made again for each attempt
            self._heartbeats.tell(rescue=dict(self._request), at_risk=self._history.paths_at_risk)

    def begin_attempt(self) -> None:
        self._history.begin_attempt(time.time())
        self._due_at, self._stopping = time.monotonic() + self._period_s, False
        self._seen.clear()
        self._said.clear()
        self._tell(ending=False, stopping=False)

    def _reports(self, node: Node) -> dict[int, tuple[ProcessId, RescueReport]]:
        ranks = node.observer.process_table.ranks
        return {
            n: (p.identity, p.beat.rescue) for n, p in ranks.items() if p.beat and p.beat.rescue
        }

    def update(self, node: Node) -> None:
        """After each observation."""
        beats, now, history = node.observer.beats(), time.time(), self._history
        progress = max((beat.steps + beat.heartbeats for beat in beats), default=0)
        history.update(now, progress, (save for beat in beats for save in beat.saves))
        reports = self._reports(node)
        for rank, (process, report) in reports.items():
            for outcome in (o for o in report.outcomes if o.number > self._seen.get(process, 0)):
                self._seen[process] = outcome.number
                self._record(rank, outcome, progress - ((report.step or 0) - (outcome.step or 0)))
        if history.unresolved and any(beat.steps or beat.about_to_save for beat in beats):
            loads = [load for beat in beats for load in beat.loads]
            event = history.resolve(loads, restored=any(beat.restored for beat in beats))
            # Rank 0 may load for all, and only its node would see that.
            if event and (event.fields["path"] or any(rank.rank == 0 for rank in node.ranks)):
                self._context.emit(event)
            self._tell()
        if not history.unresolved:
            self._reached = max((r.step or 0 for _, r in reports.values()), default=self._reached)
        rescuable = any(report.step is not None for _, report in reports.values())
        self._context.at_risk = history.at_risk(now, rescuable=rescuable)
        self._context.publisher.show_work(self._context.at_risk, history.redone_s)
        if not self._stopping:
            self._serve_schedule(node)

    def _record(self, rank: int, outcome: RescueOutcome, progress: int) -> None:
        kind, step, path = outcome.kind, outcome.step, outcome.path
        self._latest = outcome
        self._is_ours = self._is_ours or kind in (RescueResult.SAVED, RescueResult.FOUND)
        if kind is RescueResult.SAVED:
            self._history.update(
                time.time(), 0, [CheckpointUse(path, time.time(), max(1, progress))]
            )
            if self._context.settings.rescue_every_s is None:
                self._period_s = max(PERIOD_S, outcome.took_s / MAX_COST)
        elif kind is RescueResult.LOADED and self._history.unresolved:
            self._history.resolve_by_rescue(self._reached - (step or 0))
            self._tell()
        # Every rank says that it has loaded, and most give the same reason for a failure.
        news = (kind, outcome.reason or step)
        if news in self._said or kind in (RescueResult.KEPT, RescueResult.FOUND):
            return
        self._said.add(news)
        fields = {"step": step, "path": path}
        if kind is RescueResult.FAILED:
            self._fail(f"on rank {rank}, {outcome.reason}", step)
        elif kind is RescueResult.LOADED:
            self._context.emit(
                Event(
                    EventName.RESCUE_LOADED,
                    f"going on from step {step}, as rescued in {path}",
                    fields,
                )
            )
        else:
            message = f"rank {rank} saved step {step} to {path}, in {text.duration(outcome.took_s)}"
            self._context.emit(Event(EventName.RESCUE_SAVED, message, fields))

    def _fail(self, reason: str, step: int | None = None) -> None:
        reason = text.redact(reason)
        fields = {"step": step, "path": str(self._folder / FILE), "reason": reason}
        self._context.emit(Event(EventName.RESCUE_FAILED, f"no rescue: {reason}", fields))

    def _candidates(self, node: Node, verdict: Verdict | None = None) -> list[int]:
        """The ranks that could save, the best first. In a deadlock even a culprit is sound."""
        reports = self._reports(node)
        unsound = (
            (*verdict.culprits, *verdict.suspects)
            if verdict and verdict.tier is not Tier.DEADLOCK
            else ()
        )
        able = [
            r.rank
            for r in node.ranks
            if r.fresh and r.rank in reports and reports[r.rank][1].step is not None
        ]
        return sorted(
            able, key=lambda n: (n in unsound, -(reports[n][1].step or 0) if verdict else 0, n)
        )

    def _ask(self, node: Node, rank: int, fresh_s: float = 0.0) -> None:
        self._asked, self._latest = self._asked + 1, None
        self._tell(ask=self._asked, by=str(self._reports(node)[rank][0]), fresh_s=fresh_s)

    def _serve_schedule(self, node: Node) -> None:
        """The periodic rescue, and `ddpwatch save`. Neither holds the loop up."""
        folder, now = self._context.folder, time.monotonic()
        if self._save_due_by:
            answered = any(
                r.answered >= self._asked for _, r in self._reports(node).values() if r.outcomes
            )
            if (answered and self._latest) or now > self._save_due_by:
                self._save_due_by = 0.0
                folder.answer_save(*self._answer())
            return
        wanted, periodic = folder.take_save_request(), self._period_s > 0 and now >= self._due_at
        if not (wanted or periodic):
            return
        ranks = self._candidates(node)
        if wanted and ranks:
            self._save_due_by = now + FAULT_LIMIT_S
            self._ask(node, ranks[0])
        elif wanted:
            refusal = next((r.refusal for _, r in self._reports(node).values() if r.refusal), None)
            why = "the job has taken no step yet, or has neither --rescue nor ddpwatch.resume()"
            folder.answer_save(False, text.redact(refusal or why))
        elif ranks and not any(report.busy for _, report in self._reports(node).values()):
            self._due_at = now + self._period_s
            # Nodes that share the folder need not all write.
            self._ask(node, ranks[0], fresh_s=self._period_s / 2)

    def _answer(self) -> tuple[bool, str]:
        outcome = self._latest
        if outcome is None or outcome.reason:
            return False, text.redact(outcome.reason) if outcome else "the rank did not answer"
        return True, f"step {outcome.step} is in {outcome.path}"

    def save_now(self, node: Node, verdict: Verdict | None, each: Callable[[], None]) -> None:
        """Before the ranks are signalled. `verdict` is None if ddpwatch has been told to stop."""
        self._stopping, signals = True, self._context.signals
        self.update(node)  # a rank whose peer has died may have saved unasked
        reports = self._reports(node)
        if not reports:
            return
        limit_s, stops = FAULT_LIMIT_S if verdict else SIGNAL_LIMIT_S, len(signals.stops)
        deadline = time.monotonic() + limit_s

        def wait(done: Callable[[], bool]) -> bool:
            while not done() and time.monotonic() < deadline and len(signals.stops) == stops:
                signals.sleep(0.02)
                node.poll()
                node.observe()
                self.update(node)
                each()
            return done()

        def busy() -> list[int]:
            reports = self._reports(node)
            live = (
                rank.rank for rank in node.ranks if rank.alive and rank.state is not State.STOPPED
            )
            return [n for n in live if n in reports and reports[n][1].busy]

        self._tell(ending=bool(verdict), stopping=not verdict)
        for rank in self._candidates(node, verdict)[:MAX_RANKS_ASKED]:
            self._ask(node, rank)
            start_by = time.monotonic() + START_LIMIT_S

            def answered(rank: int = rank, start_by: float = start_by) -> bool:
                now = self._reports(node)
                gone = rank not in now or not any(r.rank == rank and r.alive for r in node.ranks)
                late = rank not in busy() and time.monotonic() > start_by
                return gone or late or now[rank][1].answered >= self._asked

            if not wait(answered) or (
                self._latest and self._latest.kind is not RescueResult.FAILED
            ):
                break
        if not wait(lambda: not busy()):
            self._fail(
                f"{text.name_ranks(busy())} had not finished writing after {text.duration(limit_s)}"
            )
        elif (
            self._latest is None
            and not self._said
            and not any(r.refusal for _, r in reports.values())
        ):
            self._fail("no rank that could save has answered")

    def will_save_on_sigterm(self, node: Node) -> bool:
        reports = self._reports(node).values()
        return bool(reports) and all(report.holds_sigterm for _, report in reports)

    def read_last_reports(self, node: Node) -> None:
        """Of ranks that saved on SIGTERM, and have gone."""
        with contained(self._context.events):
            node.observe()
            self.update(node)

    def go_on(self) -> None:
        """The verdict was withdrawn."""
        self._stopping = False
        self._tell(ending=False, stopping=False)

    def succeeded(self) -> None:
        """A run that has finished must not be resumed. Another job's rescue is left alone."""
        if self._is_ours:
            self._is_ours = False
            call_with_deadline(
                lambda: (self._folder / FILE).unlink(missing_ok=True), DISK_TIMEOUT_S, None
            )

    def _close(self) -> None:
        if self._context.mode is not Mode.SIDECAR:  # its trainer may go on under the next one
            call_with_deadline(
                lambda: shutil.rmtree(self._temporary, ignore_errors=True), DISK_TIMEOUT_S, None
            )
