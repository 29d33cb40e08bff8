"""Tells this node's ranks when a snapshot is wanted, and follows what they report of theirs."""

import contextlib
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ddpwatch import masking
from ddpwatch.model import (
    CheckpointUse,
    Event,
    EventName,
    LoadedEvent,
    RescueOutcome,
    RescueReport,
    RescueResult,
)
from ddpwatch.observe.heartbeats import ProcessId
from ddpwatch.probe.protocol import RescueRequest
from ddpwatch.probe.snapshots.storage.parts import JOB_NAME
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.recovery import sources
from ddpwatch.watchdog.recovery.archive import RescueArchive
from ddpwatch.watchdog.recovery.checkpoints import Checkpoints
from ddpwatch.watchdog.recovery.writes import RENEW_S, RescueWrites, Written

if TYPE_CHECKING:
    from typing_extensions import Unpack

PERIOD_S = 600.0
SAVE_LIMIT_S = 60.0
SIGNAL_LIMIT_S = 20.0  # a scheduler may kill 30 s after its signal
BOUNDARY_S = 3.0  # besides two steps, for the ranks to come to a boundary


class Rescues:
    """Lasts for the run, on the loop's thread. Only `before_signal` and `conclude` wait."""

    def __init__(self, context: RunContext, target: Target) -> None:
        self._context = context
        self._heartbeats = target.heartbeats
        settings = context.settings
        is_sidecar = context.mode is Mode.SIDECAR
        # Under a sidecar, the reports' folder is the only one that the trainer is known to share.
        default = (
            target.heartbeats.reports if is_sidecar else context.folder.path
        ) / sources.IN_RUN
        disk = settings.rescue.absolute() if settings.rescue else default
        if settings.rescue:
            sources.check_folder(disk)
        given = sources.Given()
        if settings.resume_from:
            given = sources.find(settings.resume_from, settings, context.folder.path)
        self._given = given
        self._writes = RescueWrites(context, RescueArchive(target.heartbeats.snapshots, disk))
        self._checkpoints = Checkpoints(context, target)
        self._period_s = PERIOD_S if settings.rescue_every_s is None else settings.rescue_every_s
        self._request: RescueRequest = {
            "run": secrets.token_hex(8),
            "dir": None if is_sidecar and not settings.rescue else str(disk),
            "unchanged": bool(settings.rescue or settings.resume_from),
            "notes_reads": bool(settings.rescue),
            "keeps_variables": not is_sidecar,
            "given": given.jobs,
            "file": given.file,
            "cuda": settings.rescue_cuda,
            "trainers": settings.adapt_trainers,
            "restarts": target.job.max_restarts != 0,
            "every_s": self._period_s,
            "restart_args": settings.restart_args,
        }
        self._asked = self._keeps = 0  # how often a snapshot was asked for: now, and in due course
        self._due_at = time.monotonic() + self._period_s
        self._save_by = 0.0  # when `ddpwatch save` stops waiting for a new snapshot
        self._owes_answer = False
        self._seen: dict[ProcessId, int] = {}
        self._said: set[tuple[RescueResult, object]] = set()
        self._last = RescueReport()  # the latest that named a job
        self._written: tuple[str | None, str | None] = (None, None)
        self._at_risk = 0  # the steps that the last attempt took after its last snapshot
        self._retire_until = 0.0
        self._pruned: str | None = None
        self._renewed: tuple[float, str | None] = 0.0, None
        self._renew()
        self._tell()

    def _renew(self) -> None:
        self._renewed = time.monotonic(), self._last.job
        self._writes.renew([folder for each in self._given.jobs.values() for folder in each])

    def _tell(self, **changes: "Unpack[RescueRequest]") -> None:
        self._request.update(changes)
        with contextlib.suppress(OSError):  # the folder is made again for each attempt
            self._heartbeats.tell(rescue=self._request.copy())

    def begin_attempt(self) -> None:
        self._at_risk = self._context.at_risk.steps if self._context.at_risk else 0
        with contained(self._context.events):
            self._checkpoints.begin_attempt()
        self._seen.clear()
        self._said = {news for news in self._said if news[0] is RescueResult.SKIPPED}
        self._tell(ending=False, warned=False, signalling=False)

    def _reports(self, node: Node) -> dict[ProcessId, RescueReport]:
        ranks = node.observer.process_table.ranks.values()
        return {p.identity: p.beat.rescue for p in ranks if p.beat and p.beat.rescue}

    def update(self, node: Node) -> None:
        """Call it after each observation."""
        reports = self._reports(node)
        for process, report in reports.items():
            for outcome in (o for o in report.outcomes if o.number > self._seen.get(process, 0)):
                self._seen[process] = outcome.number
                self._log(outcome)
        self._checkpoints.update(node, list(reports.values()))
        if named := [r for r in reports.values() if JOB_NAME.fullmatch(r.job or "")]:
            self._follow(named[0])
        for written in self._writes.collect():
            self._note_written(written)
        self._serve_save(node)
        renewed_at, job = self._renewed
        if job != self._last.job or time.monotonic() - renewed_at > RENEW_S:
            self._renew()

    def _log(self, outcome: RescueOutcome) -> None:
        """Every rank says that it has loaded, and most give the same reason for a failure."""
        kind = outcome.kind
        step = outcome.step
        path = outcome.path
        news = kind, outcome.reason or (step, Path(path).name)
        if news in self._said:
            return
        self._said.add(news)
        if kind is RescueResult.FAILED:
            self._writes.fail(outcome.reason, step)
        elif kind is RescueResult.SKIPPED:
            reason = masking.redact(outcome.reason)
            self._context.emit(Event(EventName.ADAPTER_SKIPPED, reason, {"reason": reason}))
        elif kind is RescueResult.INEXACT:
            fields = {"step": step, "reason": masking.redact(outcome.reason)}
            self._context.emit(
                Event(EventName.RESUME_INEXACT, masking.redact(outcome.reason), fields)
            )
        else:
            self._checkpoints.resumed(self._at_risk)
            folder = self._context.settings.rescue
            if folder and Path(path).parent == folder.absolute() and path != self._given.file:
                self._writes.loaded_files |= {Path(path)} if path.endswith(".pt") else set()
            in_memory = Path(path).parent.name == self._heartbeats.snapshots.name
            source = "the last snapshot" if in_memory else path
            message = f"going on from step {step}, as saved in {source}"
            self._context.emit(
                LoadedEvent(
                    EventName.RESCUE_LOADED, message, {"step": step, "path": path}, step=step or 0
                )
            )

    def _follow(self, report: RescueReport) -> None:
        """Writes the sets that the ranks have marked for the disk, and asks for the next one."""
        now = time.monotonic()
        if report.job != self._last.job and self._last.job:
            self._retire_until = now + 5  # the other ranks may come a little later
        self._last = report
        if self._period_s and now >= self._due_at:
            self._due_at = now + self._period_s
            self._keeps += 1
            self._tell(keep=self._keeps)
        if self._writes.busy:
            return
        if report.job and report.kept and (report.job, report.kept) != self._written:
            self._written = report.job, report.kept
            self._due_at = now + self._period_s
            self._writes.start(report.job, report.kept, report.whole)
        elif report.job and report.on_disk and report.whole != self._pruned:
            self._pruned = report.whole
            self._writes.prune(report.job)
        elif now < self._retire_until:
            self._writes.retire()

    def _note_written(self, written: Written) -> None:
        last = self._last
        if written.rescue and str(written.rescue.name) == last.whole:
            save = CheckpointUse(str(written.path), time.time(), max(1, last.progress))
            self._checkpoints.history.note_rescue(save)

    # Snapshots on request

    def _ask(self, node: Node, limit_s: float) -> float:
        """Asks for a snapshot at the next boundary. Returns the time by which one should come."""
        self._asked += 1
        self._tell(ask=self._asked)
        step_s = max((beat.last_step_s for beat in node.observer.beats()), default=0)
        return time.monotonic() + min(limit_s, BOUNDARY_S + 2 * step_s)

    def _awaits_snapshot(self, node: Node, due_by: float) -> bool:
        reports = [report for report in self._reports(node).values() if report.active]
        if all(report.answered >= self._asked for report in reports):
            return False
        return time.monotonic() < due_by or any(report.busy for report in reports)

    def _serve_save(self, node: Node) -> None:
        """Serves `ddpwatch save`. If no boundary comes, the last snapshot is written."""
        folder = self._context.folder
        last = self._last
        if self._save_by:
            if not self._awaits_snapshot(node, self._save_by):
                self._save_by = 0.0
                self._owes_answer = True
                self._writes.latest = None
                if last.job:
                    self._writes.start(last.job, last.whole, last.whole)
        elif self._owes_answer:
            if not self._writes.busy:
                self._owes_answer = False
                folder.answer_save(*self._answer(node))
        elif folder.take_save_request():
            self._save_by = self._ask(node, SAVE_LIMIT_S)

    def _answer(self, node: Node) -> tuple[bool, str]:
        written = self._writes.latest
        if written and written.rescue and not written.error:
            return True, f"step {written.rescue.step} is in {written.path}"
        refusals = (report.refusal for report in self._reports(node).values() if report.refusal)
        why = "the job has taken no snapshot yet, or has neither --rescue nor ddpwatch.resumable()"
        return False, masking.redact((written and written.error) or next(refusals, why))

    def before_signal(self, node: Node, number: int, each: Callable[[], None]) -> None:
        """Has the ranks take a snapshot, since the signal may end them or their loaders."""
        signals = self._context.signals
        reports = self._reports(node).values()
        self._tell(warned=True)
        if not any(report.active for report in reports):
            return
        self._tell(signalling=True)
        due_by = self._ask(node, SIGNAL_LIMIT_S)
        stops = len(signals.stops)
        deadline = time.monotonic() + SIGNAL_LIMIT_S
        while self._awaits_snapshot(node, due_by) and any(rank.alive for rank in node.ranks):
            if time.monotonic() > deadline or signals.stops[stops:].count(signal.SIGINT):
                return
            signals.sleep(0.02)
            node.poll()
            node.observe()
            each()

    def after_signal(self) -> None:
        """Lets the ranks go on, which have waited at their boundary for the signal."""
        self._tell(signalling=False)

    # The end of an attempt, and of the run

    def set_ending(self, ending: bool) -> None:
        """Ranks that are hung, or have lost a peer, must not hold a signal back for a snapshot."""
        self._tell(ending=ending)

    def read_last_reports(self, node: Node) -> None:
        """Logs what the ranks reported just before they exited."""
        with contained(self._context.events):
            node.observe()
            self.update(node)

    def write_now(self, each: Callable[[], None]) -> None:
        """Writes this node's newest snapshot to disk, for the node that may take its place."""
        if self._last.job:
            self._writes.start(self._last.job, None, self._last.whole)
            self._writes.finish(each)

    def conclude(self, exit_code: int, each: Callable[[], None]) -> Callable[[], None]:
        """Saves or deletes the run's rescue. Returns a function that says how to go on from it."""
        last = self._last
        writes = self._writes
        self._checkpoints.close()
        kept = writes.conclude(succeeded=not exit_code, job=last.job, since=last.whole, each=each)
        why = "" if exit_code else "the script exited before the end of its loop, so "
        resumes = last.resumes or not last.job
        run = self._request["run"]
        return lambda: (
            writes.say_how_to_go_on(kept, run, resumes=resumes, why=why) if kept else None
        )
