"""Notices the checkpoints that the script saves and loads.

It wraps private functions that return before any data moves, so the public ones stay as they are.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import sys
import time
from typing import Any, Callable

from .. import files, frames
from ..stacks import variables
from .wrapping import note_calls

MAX_KEPT = 8
MAX_LISTED = 2000
_DCP = "torch.distributed.checkpoint.filesystem"
_OURS = (".distcp", "rescue.pt")  # parts of a distributed checkpoint, and our own file


def _path(target: Any) -> str | None:
    if isinstance(target, (str, os.PathLike)):
        return os.path.abspath(os.fsdecode(target))
    name = getattr(target, "name", None) or getattr(target, "path", None)
    if isinstance(name, str):
        return os.path.abspath(name)
    for frame in frames.walk(sys._getframe()):
        if frame.f_code.co_name == "_atomic_save":  # Lightning's, which saves into memory first
            return str(variables.of(frame).get("filepath"))
    return None


class CheckpointLog:
    """`progress` counts the steps so far. `before_save` may hold a save back for a moment."""

    def __init__(self, progress: Callable[[], int], before_save: Callable[[str], None]) -> None:
        self._progress = progress
        self._before_save = before_save
        self.saves: collections.deque[dict[str, Any]] = collections.deque(maxlen=MAX_KEPT)
        self.is_ours = False  # what is being written is a snapshot
        self.unsettled = False  # the last save may yet be renamed
        self._followed_at = 0.0  # the time of the last save that `follow_while_stopped` took up
        self.loads: list[dict[str, Any]] = []  # the newest files
        self._unhooked: list[tuple[str, str, Callable[..., None]]] = [
            ("torch.serialization", "_open_zipfile_writer", lambda f, *_: self._saving(f)),
            ("torch.serialization", "_open_file_like", self._opening),
            ("safetensors.torch", "serialize_file", lambda _, f, *__: self._saving(f)),
            ("safetensors.torch", "safe_open", lambda f, *_: self._loading(f)),
            (_DCP, "_FileSystemWriter.prepare_local_plan", lambda w, *_: self._saving(w.path)),
            (_DCP, "FileSystemReader.read_metadata", lambda r, *_: self._loading(r.path)),
        ]

    def hook(self) -> bool:
        """Wraps the functions whose modules have been imported by now. True once all are."""
        due, self._unhooked = self._unhooked, []  # so that no other thread wraps one again
        self._unhooked += [entry for entry in due if not note_calls(*entry)]
        return not self._unhooked

    def _opening(self, target: Any, mode: str) -> None:
        (self._saving if "w" in mode else self._loading)(target)

    def _saving(self, target: Any) -> None:
        if not self.is_ours and (path := _path(target)) and not path.endswith(_OURS):
            self._before_save(path)
            self.unsettled = True
            self.saves.append(
                {"path": frames.text(path, 1000), "at": time.time(), "progress": self._progress()}
            )

    def follow_after_step(self) -> None:
        self.unsettled = False
        self._follow_rename()

    def follow_while_stopped(self) -> None:
        """Follows up a save, once, if the rank hangs or fails before its next step."""
        if self.unsettled and self.saves and self.saves[-1]["at"] != self._followed_at:
            self._followed_at = self.saves[-1]["at"]
            files.call_with_deadline(self._follow_rename)

    def _follow_rename(self) -> None:
        """A script may write under one name, and then give the file its real one."""
        with contextlib.suppress(OSError, IndexError):
            self._find_renamed(self.saves[-1])

    @staticmethod
    def _find_renamed(save: dict[str, Any]) -> None:
        path = save["path"]
        rest = ""
        while not os.path.lexists(path):  # it may be a folder above the file that was renamed
            folder = os.path.dirname(path)
            if os.path.isdir(folder):
                with os.scandir(folder) as entries:
                    changed = [
                        (e.stat().st_ctime, e.path) for e in itertools.islice(entries, MAX_LISTED)
                    ]
                stem = re.sub(r"^\W*(te?mp)?\W*|\..*", "", os.path.basename(path))
                new = [
                    (stem in os.path.basename(p), at, p)
                    for at, p in changed
                    if at >= save["at"] - 1
                ]
                save["renamed"] = bool(new)
                save["path"] = frames.text(max(new)[2] + rest, 1000) if new else save["path"]
                return
            path, rest = folder, f"/{os.path.basename(path)}{rest}"
            if not os.path.isabs(path):  # a URL
                return

    def _loading(self, target: Any) -> None:
        if (path := _path(target)) and not path.endswith(_OURS):
            entry = {"path": frames.text(path, 1000), "at": os.stat(path).st_mtime}
            others = [load for load in self.loads if load["path"] != entry["path"]]
            self.loads = sorted([*others, entry], key=lambda load: load["at"])[-MAX_KEPT:]
