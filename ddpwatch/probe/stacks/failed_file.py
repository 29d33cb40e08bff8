"""The file that an exception is about, and the state of its disk, which libraries often hide."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import stat
import time
from types import FrameType
from typing import Any, Iterable, Sequence

from .. import files, frames
from ..system import limits
from . import variables

_STARTED = time.time()
_DIGITS = re.compile(r"\d+")
MAX_LISTED = 2000
# Functions that load or save, by the end of their file's path, and their argument for the file.
_ARGUMENTS = {
    ("/torch/serialization.py", "load"): "f",
    ("/torch/serialization.py", "save"): "f",
    ("/torch/jit/_serialization.py", "load"): "f",
    ("/checkpoint/state_dict_loader.py", "load"): "checkpoint_id",
    ("/checkpoint/state_dict_loader.py", "_load_state_dict"): "storage_reader",
    ("/checkpoint/state_dict_saver.py", "_save_state_dict"): "storage_writer",
    ("/safetensors/torch.py", "load_file"): "filename",
    ("/safetensors/torch.py", "save_file"): "filename",
    ("/transformers/modeling_utils.py", "load_state_dict"): "checkpoint_file",
    ("/utilities/cloud_io.py", "_load"): "path_or_url",
    ("/utilities/cloud_io.py", "_atomic_save"): "filepath",
    ("/numpy/lib/_npyio_impl.py", "load"): "file",
    ("/numpy/lib/_npyio_impl.py", "save"): "file",
}
_OPEN_FILES = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def _path_of(value: Any) -> str | None:
    """Runs no code of the script's. A URL is not taken, since it may hold credentials."""
    if type(value) in _OPEN_FILES:
        value = value.name
    elif "path" in frames.fields(value):  # a storage reader or writer, or a file of fsspec's
        value = frames.fields(value)["path"]
    if type(value).__module__.partition(".")[0] == "pathlib":
        value = str(value)
    return value if type(value) is str and value and "://" not in value else None


def _find(errors: Sequence[BaseException], stack: Iterable[FrameType]) -> tuple[str, str] | None:
    """Returns the path, and the call that had it."""
    for frame in stack:
        code = frame.f_code
        for (file, function), argument in _ARGUMENTS.items():
            if code.co_name == function and code.co_filename.endswith(file):
                path = _path_of(variables.of(frame).get(argument))
                if path:
                    return path, f"{file}:{function}"
    # A file that was not found is often only a first try, so it counts only as the last error.
    named = [e for e in errors if isinstance(e, OSError) and not isinstance(e, FileNotFoundError)]
    named += [e for e in errors[:1] if isinstance(e, FileNotFoundError)]
    path = next(filter(None, (_path_of(error.filename) for error in named)), None)
    return (path, "") if path else None


def _lookalike(path: str) -> str | None:
    """Finds a new entry beside the first missing part of the path, which differs only in digits."""
    while not os.path.lexists(os.path.dirname(path)):
        path = os.path.dirname(path)
    shape = _DIGITS.sub("0", os.path.basename(path))
    with os.scandir(os.path.dirname(path)) as entries:
        for entry in itertools.islice(entries, MAX_LISTED):
            if _DIGITS.sub("0", entry.name) == shape and entry.stat().st_mtime >= _STARTED:
                return frames.text(entry.path, 1000)
    return None


def _measure(path: str, facts: dict[str, Any]) -> None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        facts["changed_since_start"] = status.st_mtime >= _STARTED
        facts["size_bytes"] = status.st_size if stat.S_ISREG(status.st_mode) else None
    with contextlib.suppress(OSError, ValueError):
        if facts["was_missing"]:
            facts["exists_now"] = os.path.exists(path)
            facts["lookalike"] = None if facts["exists_now"] else _lookalike(path)
    with contextlib.suppress(OSError, ValueError):
        disk = os.statvfs(path if os.path.exists(path) else os.path.dirname(path))
        # File systems that keep no such count report a total of 0.
        if disk.f_blocks:
            facts["free_bytes"] = disk.f_bavail * disk.f_frsize
        if disk.f_files:
            facts["free_inodes"] = disk.f_favail


def _measure_with_deadline(path: str, was_missing: bool) -> dict[str, Any]:
    """Measures on another thread, since a dead mount blocks for good.

    What came in time is returned.
    """
    facts: dict[str, Any] = {"was_missing": was_missing}
    files.call_with_deadline(lambda: _measure(path, facts))
    return dict(facts)


def _says_missing(error: BaseException) -> bool:
    """torch.save has an error of its own for a missing folder."""
    is_torchs = type(error) is RuntimeError and str(error).startswith("Parent directory ")
    return is_torchs or isinstance(error, FileNotFoundError)


def describe(errors: Sequence[BaseException], stack: Iterable[FrameType]) -> dict[str, Any] | None:
    """Finds the file in a chain of exceptions and their frames.

    It never raises, and has a deadline.
    """
    with contextlib.suppress(Exception):
        found = _find(errors, stack)
        if found:
            path = os.path.abspath(found[0])
            return {
                "path": frames.text(path, 1000),
                "call": found[1],
                "size_limit_bytes": limits.file_size(),
                **_measure_with_deadline(path, _says_missing(errors[0])),
            }
    return None
