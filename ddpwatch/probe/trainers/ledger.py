"""The checkpoints that a trainer has written in one call, and the choice of one to go on from.

A *record* names a checkpoint, and holds what the library does not keep in it. Each rank's part
lists its latest records, so ownership, agreement and the rescue on disk work as for any snapshot.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from time import monotonic
from typing import Any, Callable, Dict

from ..snapshots import job
from ..snapshots.host import Host
from ..snapshots.identity import Identity
from ..snapshots.peers import world_size
from ..snapshots.schedule import Schedule
from ..snapshots.state import objects
from ..snapshots.storage import parts
from ..snapshots.storage.parts import RescueError, SetName

MAX_OWN = 4  # records of the script's own checkpoints
WRITES_A_STEP = 64
GUESSED_BYTES_PER_S = 3e8
LEAST_COST_S = 0.01
_UNUSABLE = "unusable"

# `path`, `step`, `is_ours`, `extras`, and `files`. That maps each file that this rank writes last
# to its stamps `before` and `after` the write.
Record = Dict[str, Any]


def _stamp(path: str) -> list[int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns]
    return None


class Ledger:
    """It is the Taker of its own schedule. Every rank must make the same calls."""

    resumes = True

    def __init__(self, host: Host) -> None:
        self._host = host
        self.schedule = Schedule(host, self)
        self.job: job.JobFolder | None = None
        self.takes_snapshots = bool(host.settings.get("notes_reads"))
        self.state_bytes: Callable[[], int] = int
        self._records: list[Record] = []
        self._origin: str | None = None  # what the script asked to go on from, at the job's start
        self._number = 0
        self._first: tuple[float, int] | None = None
        self._pending: tuple[SetName, Record, int] | None = None
        self._begun: set[str] = set()
        self._is_given = self.is_resized = False

    # The start

    def start(
        self, call: dict[str, Any], layout: object, settings: object, asked: str | None
    ) -> None:
        host = self._host
        identity = Identity(
            call, layout, settings, world_size(), list(host.settings["restart_args"])
        )
        met = job.meet(host, identity, None)
        assert not isinstance(met, str)
        self.job, found = met
        self.job.writer.is_on_disk = self.takes_snapshots
        self._origin = asked
        self._is_given = found.given
        if found.part:
            state = objects.Restorer().owned(found.part.state())
            if "records" not in state:
                raise RescueError("the rescue in --resume-from was not made under this trainer")
            self._records = state["records"]
            self._begun = {record["path"] for record in self._records}
            self.is_resized = bool(found.part.others)
            self._origin = asked if found.given else state["origin"]
        self.schedule.start(self.job.peers)

    def choose(
        self, asked: str | None, is_sound: Callable[[str], bool], *, is_broken: bool = False
    ) -> Record | None:
        """Returns the record to go on from, or None to do as the script has `asked`.

        `is_sound` tells whether a file of a checkpoint is complete. `is_broken` says that the
        script's own choice is not.
        """
        assert self.job
        own = [_is_whole(record, is_sound) for record in self._records]
        marker = f"{self.job.writer.memory}/{_UNUSABLE}"
        reason = parts.read_file(marker, 1000).decode() if os.path.exists(marker) else None
        whole, is_broken, reason = self.job.peers.decide([own, is_broken, reason], _on_all)
        if reason:
            news = f"the last attempt could not resume ({reason}), so the script is left as it is"
            self._host.note("skipped", "", None, news)
            return None
        pairs = list(zip(self._records, whole))
        self._records = records = [record for record, is_whole in pairs if is_whole]
        lost = [record for record, is_whole in pairs[-1:] if record["is_ours"] and not is_whole]
        if lost and not os.path.isdir(os.path.dirname(lost[0]["path"])):
            news = f"{lost[0]['path']} is not there for every rank; a trainer needs a shared disk"
            self._host.note("failed", lost[0]["path"], None, self.job.peers.first("lost", news))
        elif lost:
            raise parts.damaged(lost[0]["path"], "a file has been changed or cut short")
        is_half_written = is_broken or asked in (r["path"] for r, ok in pairs if not ok)
        same = [record for record in records if record["path"] == asked]
        if asked is None or self._is_given or (is_half_written and not same):
            return max(reversed(records), key=lambda record: record["step"], default=None)
        latest = [record for record in records if not record["is_ours"]][-1:]
        # The script means "the latest" or "where the job began", from which our snapshot follows.
        if asked == self._origin or (same and same[-1:] == latest):
            later = [
                r
                for r in records
                if r["is_ours"] and r["step"] > (same[-1]["step"] if same else -1)
            ]
            same += later
        return same[-1] if same else None

    def has_begun(self, path: str | None) -> bool:
        """Says whether this job has ever begun to write that checkpoint."""
        return path in self._begun

    def mark_unusable(self, reason: str) -> None:
        """The next attempt then leaves the script alone, so that it does not fail the same way."""
        if self.job:
            with contextlib.suppress(OSError):
                path = f"{self.job.writer.memory}/{_UNUSABLE}"
                parts.write_file(path, reason.encode(errors="replace"), durable=False)

    # The script's own checkpoints

    def begin_own(self, path: str, step: int, last_files: list[str], extras: Any) -> Record:
        """Call it before the library writes, since that may delete the checkpoint before."""
        record = _record(path, step, last_files, extras, is_ours=False)
        own = [each for each in self._records if not each["is_ours"]][-MAX_OWN + 1 :]
        self._records = [*(each for each in self._records if each["is_ours"]), *own, record]
        self._write(step)
        return record

    def end_own(self, record: Record) -> None:
        assert self.job
        _note_written(record)
        name = self._write(record["step"])
        self.job.note_whole(name, record["step"], self._host.progress(), keep=False)

    def _write(self, step: int, more: tuple[Record, ...] = ()) -> SetName:
        """A step lies between any two writes but the last, so every rank has written those."""
        assert self.job
        self.schedule.await_helper(60)
        self._number = max(self._number + 1, step * WRITES_A_STEP)
        name = self.job.set_name(self._number)
        writer = self.job.writer
        encoder = writer.encoder()
        tree = encoder.document({"records": [*self._records, *more], "origin": self._origin})
        writer.vacate(by_force=True)
        head = self.job.write(encoder, tree, str(self._number), step)
        folders = [r["folder"] for r in (*self._records, *more) if r["is_ours"]]
        writer.commit(name, {**head, "folders": folders})
        writer.note_whole()
        return name

    # Our snapshots

    def is_due(self, step: int, half: int = 0) -> bool:
        """`half` is 1 for a second boundary of one step, as at the end of an epoch."""
        if not self.takes_snapshots or self.job is None:
            return False
        self._first = self._first or (monotonic(), step)
        began, first_step = self._first

        def ahead(seconds: float) -> list[int]:
            return [step + 1 + int(seconds * (step - first_step) / max(1e-3, monotonic() - began))]

        is_due = self.schedule.is_due([step, half], ahead)
        self.schedule.passed([step, half])
        if is_due and (self._host.unsound() or not self.schedule.all_have_come(f"{step}.{half}")):
            self.schedule.report(None)
            return False
        return is_due

    def snapshot(
        self,
        step: int,
        extras: Any,
        save: Callable[[str], tuple[str, list[str]]],
        *,
        is_sound: bool,
    ) -> None:
        """Has the library write a snapshot.

        `save` writes into a folder. It returns the checkpoint's path, and the files that this rank
        wrote last.
        """
        own = self.job
        schedule = self.schedule
        assert own
        name = f"{parts.CHECKPOINT}{own.set_name(schedule.number)}"
        folder = f"{own.writer.disk}/{name}"
        place = None
        try:
            problem = self._obstacle(own) if is_sound else "a parameter is not finite"
            if problem := schedule.first_problem(problem):
                self._host.note("failed", folder, step, f"{problem}; the last snapshot is kept")
                return
            is_slow = max(schedule.costs, default=self.estimate_s()) > 1
            with schedule.taking(is_slow=is_slow), self._host.unnoticed():
                path, last_files = save(folder)
                record = {**_record(path, step, last_files, extras, is_ours=True), "folder": name}
                _note_written(record)
                self._pending = self._write(step, (record,)), record, self._host.progress()
            place = str(step)
        except OSError as error:
            self._host.note("failed", folder, step, f"can't write to {folder} ({error.strerror})")
        finally:
            schedule.report(place)

    def _obstacle(self, own: job.JobFolder) -> str | None:
        """A full disk would break the library's write in the middle of its collectives."""
        try:
            parts.make_folder(own.writer.disk)
            free = shutil.disk_usage(own.writer.disk).free
        except OSError as error:
            return f"can't write to {own.writer.disk} ({error.strerror})"
        return f"{own.writer.disk} is nearly full" if free < 3 * self.state_bytes() else None

    def estimate_s(self) -> float:
        return LEAST_COST_S + self.state_bytes() / GUESSED_BYTES_PER_S

    def prepare(self) -> bool:
        return False

    def share(self, _number: int, _good: bool) -> bool:
        return True

    def settle(self, whole: bool, keep: bool) -> None:
        assert self.job
        pending = self._pending
        self._pending = None
        if not whole or pending is None:
            return
        name, record, progress = pending
        self._records = [*(each for each in self._records if not each["is_ours"]), record]
        self.job.note_whole(name, record["step"], progress, keep=keep)
        disk = self.job.writer.disk
        for folder in parts.names_in(disk) if os.environ.get("LOCAL_RANK", "0") == "0" else ():
            if folder.startswith(parts.CHECKPOINT) and _order(folder) < _order(record["folder"]):
                shutil.rmtree(f"{disk}/{folder}", ignore_errors=True)

    def close(self) -> None:
        self.state_bytes = int
        self.schedule.close()


def _order(folder: str) -> list[int]:
    return [
        int(word) for word in folder[len(parts.CHECKPOINT) :].split("-")[:2] if word.isdecimal()
    ]


def _record(path: str, step: int, files: list[str], extras: Any, *, is_ours: bool) -> Record:
    stamps = {file: {"before": _stamp(file), "after": None} for file in files}
    return {"path": path, "step": step, "is_ours": is_ours, "extras": extras, "files": stamps}


def _note_written(record: Record) -> None:
    for file, stamps in record["files"].items():
        stamps["after"] = _stamp(file)


def _is_whole(record: Record, is_sound: Callable[[str], bool]) -> bool:
    """The files must be those that were written then, and not another call's of that name."""
    for file, stamps in record["files"].items():
        now = _stamp(file)
        after = stamps["after"]
        if now is None or not is_sound(file):
            return False
        if record["is_ours"]:  # nothing else writes there, and a copy has other dates
            if after is None or now[0] != after[0]:
                return False
        elif now != after if after else now == stamps["before"]:
            return False
    return os.path.exists(record["path"])


def _on_all(views: list[list[Any]]) -> list[Any]:
    whole = [all(each) for each in zip(*(view[0] for view in views))]
    return [whole, any(view[1] for view in views), next((v[2] for v in views if v[2]), None)]
