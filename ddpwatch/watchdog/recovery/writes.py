"""Writes rescues to disk in the background, logs them, and clears up when the run ends."""

import contextlib
import os
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

from ddpwatch import masking, text
from ddpwatch.background import TaskQueue
from ddpwatch.model import Event, EventName, KeptEvent
from ddpwatch.probe.snapshots.storage.parts import RescueError
from ddpwatch.watchdog.context import Mode, RunContext
from ddpwatch.watchdog.recovery import export
from ddpwatch.watchdog.recovery.archive import Rescue, RescueArchive

DEAD_DISK_S = 60.0  # without progress; or longer, at SLOWEST_BYTES_PER_S
SLOWEST_BYTES_PER_S = 20e6
IN_USE_S = 3600.0  # `ddpwatch clean` leaves a rescue alone that was renewed this recently
RENEW_S = 300.0
MAX_RETIRED = 16  # finished loops, such as earlier folds, whose rescues are kept for a restart
ROOM_FOR_RETIRED = 8  # times their size, since the script's own checkpoints come first


@dataclass(frozen=True, slots=True)
class Written:
    rescue: Rescue | None = None
    path: Path | None = None  # rescue.pt, or else the job's folder
    error: str | None = None
    took_s: float = 0.0


class RescueWrites:
    """Used on the loop's thread. Only `conclude` waits for the disk."""

    def __init__(self, context: RunContext, archive: RescueArchive) -> None:
        self._context = context
        self._archive = archive
        self._tasks = TaskQueue()
        self._pending: list[Future[list[Written]]] = []
        self._logged: set[object] = set()
        self._retired: list[str] = []
        self._allowed_s = DEAD_DISK_S
        self.loaded_files: set[Path] = set()  # each a rescue.pt that stood alone
        self.latest: Written | None = None
        if context.settings.rescue:
            self._tasks.submit(archive.sweep)

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def start(self, job: str, wanted: str | None, since: str | None) -> None:
        exports = self._context.settings.rescue is not None
        self._pending.append(self._tasks.submit(lambda: [self._write(job, wanted, since, exports)]))

    def renew(self, given: Iterable[str]) -> None:
        """Marks this run's rescues as in use, with those that it was told to go on from."""
        self._tasks.submit(lambda: self._renew(given))

    def _renew(self, given: Iterable[str]) -> None:
        for folder in (
            *map(Path, given),
            *(self._archive.disk / job for job in self._archive.jobs()),
        ):
            with contextlib.suppress(OSError):
                os.utime(folder)

    def prune(self, job: str) -> None:
        """Serves ranks that write to disk themselves."""
        self._pending.append(self._tasks.submit(lambda: self._prune(job)))

    def retire(self) -> None:
        """Moves the snapshots of the loops that have ended out of memory."""
        self._pending.append(self._tasks.submit(self._retire))

    def finish(self, each: Callable[[], None]) -> None:
        """Waits for the writes that have begun, unless the disk does not answer."""
        self._archive.moved_at = time.monotonic()
        while wait(self._pending, 0.1).not_done and not self._context.signals.stops:
            each()
            if time.monotonic() - self._archive.moved_at > self._allowed_s:
                break
        self.collect()

    def collect(self) -> list[Written]:
        """Logs the writes that have ended, and returns them."""
        done = [future for future in self._pending if future.done()]
        self._pending = [future for future in self._pending if future not in done]
        results = [written for future in done for written in future.result()]
        for written in results:
            self._log(written)
        return results

    def _log(self, written: Written) -> None:
        self.latest = written
        rescue = written.rescue
        if written.error and written.error not in self._logged:
            self._logged.add(written.error)
            self.fail(written.error)
        if rescue and (rescue.folder, rescue.name) not in self._logged:
            self._logged.add((rescue.folder, rescue.name))
            message = (
                f"saved step {rescue.step} to {written.path}, in {text.duration(written.took_s)}"
            )
            self._context.emit(Event(EventName.RESCUE_SAVED, message, _fields(written)))

    def fail(self, reason: str, step: int | None = None) -> None:
        reason = masking.redact(reason)
        fields = {"step": step, "path": str(self._archive.disk), "reason": reason}
        self._context.emit(Event(EventName.RESCUE_FAILED, f"no rescue: {reason}", fields))

    # On the writer's thread

    def _write(self, job: str, wanted: str | None, since: str | None, exports: bool) -> Written:
        began = time.monotonic()
        rescue = None
        path = None
        problem = None
        try:
            self._archive.moved_at = began
            self._allowed_s = DEAD_DISK_S + self._archive.size_in_memory(job) / SLOWEST_BYTES_PER_S
            if rescue := self._archive.write(job, wanted, since):
                path = rescue.folder
                self._allowed_s = DEAD_DISK_S + rescue.size / SLOWEST_BYTES_PER_S
            if rescue and exports and export.is_replicated(rescue):
                with contextlib.suppress(PermissionError):  # another user's, in a shared folder
                    path = export.write(rescue, self.loaded_files)
        except OSError as error:
            problem = f"can't write to {self._archive.disk} ({error.strerror})"
        except RescueError as error:
            problem = str(error)
        return Written(rescue, path, problem, time.monotonic() - began)

    def _prune(self, job: str) -> list[Written]:
        with contextlib.suppress(OSError):
            self._archive.prune(job)
        return []

    def _retire(self) -> list[Written]:
        archive = self._archive
        results = []
        with contextlib.suppress(OSError, RescueError):
            for job in filter(archive.is_retired, archive.jobs()):
                free = shutil.disk_usage(
                    next(filter(Path.exists, (archive.disk, *archive.disk.parents)))
                ).free
                has_room = free > ROOM_FOR_RETIRED * archive.size_in_memory(job)
                if has_room and (job in self._retired or len(self._retired) < MAX_RETIRED):
                    self._retired += [job] if job not in self._retired else []
                    results.append(self._write(job, None, None, False))
                archive.free(job)
        return results

    def _conclude(self, succeeded: bool, last: str | None, since: str | None) -> list[Written]:
        archive = self._archive
        jobs = sorted(archive.jobs(), key=lambda job: job == last)
        unfinished = [job for job in jobs if not archive.has_finished(job)]
        if not succeeded or any(job == last or not archive.is_void(job) for job in unfinished):
            for job in jobs if self._context.mode is not Mode.SIDECAR else ():  # it may still train
                archive.remove_unfinished(job)
            return [
                self._write(job, None, since if job == last else None, job == jobs[-1])
                for job in jobs
            ]
        path = archive.disk / export.FILE
        with contextlib.suppress(OSError):
            if jobs and (export.comment_of(path) or {}).get("folder") in jobs:
                path.unlink()
            for path in self.loaded_files:
                if export.comment_of(path) is not None and "folder" not in (
                    export.comment_of(path) or {}
                ):
                    path.unlink()
        for job in jobs:
            archive.delete(job)
        if jobs and not self._context.settings.rescue:
            with contextlib.suppress(OSError):
                archive.disk.rmdir()
        return []

    # The end of the run

    def conclude(
        self, *, succeeded: bool, job: str | None, since: str | None, each: Callable[[], None]
    ) -> Written | None:
        """Deletes a finished job's rescues. Otherwise it writes the newest, and returns that."""
        stops = self._context.signals.stops
        self._archive.moved_at = time.monotonic()
        self._pending.append(
            last := self._tasks.submit(lambda: self._conclude(succeeded, job, since))
        )
        interrupts = stops.count(signal.SIGINT)
        while not wait([last], 0.1).done:
            each()
            is_dead = time.monotonic() - self._archive.moved_at > self._allowed_s
            if is_dead or stops.count(signal.SIGINT) > interrupts:
                why = f"{self._archive.disk} does not answer" if is_dead else "Ctrl+C came again"
                self.fail(f"the last snapshot was not written, since {why}")
                return None
        self.collect()
        return next((written for written in reversed(last.result()) if written.rescue), None)

    def say_how_to_go_on(self, written: Written, run: object, *, resumes: bool, why: str) -> None:
        """`run` is this run's mark in the heads that its ranks have written."""
        context = self._context
        rescue = written.rescue
        assert rescue
        is_spread = any(head["nodes"] > 1 for head in rescue.heads.values())
        name = rescue.folder.name if is_spread else context.identity.run_id
        option = f"--resume-from {shlex.quote(name)}"
        if not resumes:
            how = f"The script loads no rescue. Call ddpwatch.resume() in it, and add {option}"
        elif context.settings.rescue or context.mode is Mode.SIDECAR:
            how = f"To go on, run the same command again; if you edit the job first, add {option}"
        else:
            how = f"To go on, add {option} to the same command"
        message = f"{why}step {rescue.step} is kept in {written.path}. {how}"
        is_new = any(head["run"] == run for head in rescue.heads.values())
        fields = {**_fields(written), "goes_on": resumes and is_new}
        context.emit(KeptEvent(EventName.RESCUE_KEPT, message, fields, step=rescue.step))


def _fields(written: Written) -> dict[str, object]:
    assert written.rescue
    return {
        "step": written.rescue.step,
        "path": str(written.path),
        "folder": str(written.rescue.folder),
    }
