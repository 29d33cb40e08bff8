"""Follows the script's own checkpoints: how much work is at risk, and what a restart loads."""

import contextlib
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

import psutil

from ddpwatch import background, masking
from ddpwatch.diagnose.decide.checkpoints import CheckpointHistory, Remedy
from ddpwatch.model import CheckpointUse, Event, EventName, RescueReport
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.recovery.keeper import Keeper

# These are the longest waits for a disk.
LOOK_S = 0.05
LINK_S = 10.0
COPY_S = 600.0


class Checkpoints:
    """Lasts for the run, on the loop's thread. Only other threads touch the disks."""

    def __init__(self, context: RunContext, target: Target) -> None:
        self._context = context
        self._heartbeats = target.heartbeats
        self.history = CheckpointHistory()
        self._keeper = Keeper(context.folder.path)
        self._tasks = background.TaskQueue()
        self._copying: Future[list[tuple[Path, Path | OSError]]] | None = None
        self._looking: Future[set[str]] | None = None
        self._began = time.time()
        self._is_holding = False

    def _tell(self) -> None:
        at_risk = self.history.paths_at_risk
        copying = self._copying is not None
        with contextlib.suppress(OSError):  # the folder is made again for each attempt
            self._heartbeats.tell(at_risk=at_risk, copying=copying)

    def begin_attempt(self) -> None:
        self._log_copies(COPY_S)
        self._look()
        saves, progress = self.history.saves_and_progress()
        self.history.begin_attempt(time.time())
        if saves:
            attempt = self._context.identity.attempt - 1
            self._is_holding = True
            hold = self._tasks.submit(
                lambda: self._keeper.hold(saves, progress, self._began, attempt)
            )
            wait([hold], LINK_S)
        self._tell()

    def update(self, node: Node, reports: list[RescueReport]) -> None:
        beats = node.observer.beats()
        now = time.time()
        history = self.history
        progress = max((beat.steps + beat.heartbeats for beat in beats), default=0)
        history.update(now, progress, (save for beat in beats for save in beat.saves))
        resumes = any(report.resumes and report.active for report in reports)
        if snapshots := [r.progress for r in reports if r.resumes and r.whole]:
            history.note_snapshot(min(snapshots))
        self._look()
        if history.unresolved and any(beat.steps or beat.about_to_save for beat in beats):
            self._resolve(node, is_named=any(report.resumes for report in reports))
        self._log_copies(0)
        self._context.at_risk = history.at_risk(now, rescuable=resumes)
        self._context.publisher.show_work(self._context.at_risk, history.redone_s)

    def _look(self) -> None:
        """Finds out which checkpoints have been deleted. A sidecar may not see the same files."""
        paths = self.history.paths()
        if not paths or self._context.mode is Mode.SIDECAR:
            return
        if self._looking is None:
            self._looking = background.start(lambda: set(filter(_is_deleted, paths)))
            wait([self._looking], LOOK_S)
        if self._looking.done():
            self.history.deleted = self._looking.result()
            self._looking = None

    def _resolve(self, node: Node, *, is_named: bool) -> None:
        beats = node.observer.beats()
        loads: list[CheckpointUse] = [load for beat in beats for load in beat.loads]
        remedy = Remedy.NONE if is_named else self._remedy(node)
        event = self.history.resolve(loads, remedy, restored=any(beat.restored for beat in beats))
        # Rank 0 may load for all, and only its node would see that.
        if event and (event.fields["path"] or any(rank.rank == 0 for rank in node.ranks)):
            self._context.emit(event)
        self._settle(self._keeper.keep if event else None)

    def _remedy(self, node: Node) -> Remedy:
        words = list(self._context.settings.restart_args)
        if not words:
            return Remedy.ADD_RESUME
        with contextlib.suppress(psutil.Error):
            lines = [psutil.Process(rank.pid).cmdline() for rank in node.ranks if rank.pid]
            if not self._context.settings.warm_restart and not any(
                words[0] in each for each in lines
            ):
                return Remedy.PASS_ARGUMENTS
        return Remedy.CHECK_ARGUMENTS

    def resumed(self, steps_lost: int) -> None:
        """Notes that this attempt has gone on from a snapshot."""
        if self.history.unresolved:
            self.history.resolve_by_rescue(steps_lost)
            self._settle(None)

    def _settle(self, keep: Callable[[], list[tuple[Path, Path | OSError]]] | None) -> None:
        if self._is_holding and keep:
            self._copying = self._tasks.submit(keep)
        elif self._is_holding:
            self._tasks.submit(self._keeper.release)
        self._is_holding = False
        self._tell()
        self._log_copies(LOOK_S)

    def _log_copies(self, limit_s: float) -> None:
        if self._copying is None or not wait([self._copying], limit_s).done:
            return
        copying = self._copying
        self._copying = None
        self._tell()
        for path, kept in copying.result():
            shown = masking.redact(str(path))
            if isinstance(kept, OSError):
                message = f"{shown} can't be kept ({kept.strerror}), and may be overwritten"
                self._context.emit(Event(EventName.WRITE_FAILED, message))
                continue
            message = f"{shown}, which this attempt may overwrite or delete, is kept as {kept}"
            fields = {"path": shown, "kept_as": str(kept)}
            self._context.emit(Event(EventName.CHECKPOINT_KEPT, message, fields))

    def close(self) -> None:
        """An attempt that never trained may still have deleted the last one's checkpoints."""
        self._settle(lambda: self._keeper.keep(only_deleted=True))
        self._log_copies(COPY_S)


def _is_deleted(path: str) -> bool:
    return os.path.isabs(path) and not os.path.lexists(path)
