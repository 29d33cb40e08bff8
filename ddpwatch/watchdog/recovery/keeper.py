"""Keeps an attempt's newest checkpoints from a restart that does not load them.

Between two attempts, each file gets a hard link in the run's folder, which costs nothing and
outlives a deletion. A write in place would change the link too. So once the next attempt turns
out to start from scratch, the files are copied, and its first save waits for that.
"""

import contextlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from ddpwatch.model import CheckpointUse

MAX_FILES = 2000
_CLOCK_SKEW_S = 2.0


def _files(unit: Path) -> list[Path]:
    found = itertools.islice(unit.rglob("*"), MAX_FILES) if unit.is_dir() else [unit]
    return [path for path in found if stat.S_ISREG(path.lstat().st_mode)]


def _unit(path: Path, saves: Sequence[CheckpointUse], began: float) -> Path:
    """Returns the file's folder if that is one checkpoint, as Trainer's `checkpoint-80` is."""
    folder = path.parent
    steps = {save.progress for save in saves if Path(save.path).parent == folder}
    if path.is_dir() or len(steps) > 1 or not re.search(r"\d", folder.name):
        return path
    is_new = all(file.stat().st_mtime >= began - _CLOCK_SKEW_S for file in _files(folder))
    return folder if is_new and not Path.cwd().is_relative_to(folder) else path


def _newest(saves: Sequence[CheckpointUse], progress: int, began: float) -> list[Path]:
    """Picks the newest of each series, such as `best.pt` and `step-80.pt`.

    If no step followed it, it may be half written, so the one before it is picked too.
    """
    chosen: dict[Path, None] = {}
    closed: set[str] = set()
    for save in reversed(saves):
        series = re.sub(r"\d+", "", save.path)
        path = Path(save.path)
        with contextlib.suppress(OSError):
            if series not in closed and path.stat().st_uid == os.geteuid():
                chosen[_unit(path, saves, began)] = None
                if save.progress < progress:
                    closed.add(series)
    return list(chosen)


class Keeper:
    """It may block on a disk, so use it off the loop's thread, from one thread at a time."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "checkpoints"
        self._held: dict[Path, Path] = {}  # each checkpoint, and the name that it is kept under

    def hold(
        self, saves: Sequence[CheckpointUse], progress: int, began: float, attempt: int
    ) -> None:
        for unit in _newest(saves, progress, began):
            kept = self._folder / f"attempt-{attempt}" / unit.name
            if kept in self._held.values():
                kept = kept.with_name(f"{len(self._held)}-{unit.name}")
            self._held[unit] = kept
            for file in _files(unit):
                link = kept / file.relative_to(unit)
                with contextlib.suppress(OSError):  # it may be on another file system
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.hardlink_to(file)

    def release(self) -> None:
        """Lets go of the checkpoints, since the attempt has resumed."""
        held = self._held
        self._held = {}
        for kept in held.values():
            shutil.rmtree(kept, ignore_errors=True)
            with contextlib.suppress(OSError):
                kept.unlink()
        for folder in (*(kept.parent for kept in held.values()), self._folder):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def keep(self, *, only_deleted: bool = False) -> list[tuple[Path, Path | OSError]]:
        """Returns each checkpoint, with the name that it is kept under or the error."""
        results: list[tuple[Path, Path | OSError]] = []
        for unit, kept in list(self._held.items()):
            if (only_deleted and unit.exists()) or not (unit.exists() or kept.exists()):
                continue
            try:
                for file in _files(unit) if unit.exists() else ():
                    _copy(file, kept / file.relative_to(unit))
                results.append((unit, kept))
            except OSError as error:
                results.append((unit, error))
            del self._held[unit]
        self.release()
        return results


def _copy(file: Path, kept: Path) -> None:
    if kept.exists() and not kept.samefile(file):
        return  # the script has replaced the file, and our link has the earlier one
    draft = kept.with_name(f".{kept.name}.draft")
    kept.parent.mkdir(parents=True, exist_ok=True)
    try:
        shutil.copy2(file, draft)
        draft.replace(kept)
    finally:
        draft.unlink(missing_ok=True)
