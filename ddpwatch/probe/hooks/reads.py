"""Notes the small files that the script reads, such as its config. Only --rescue turns this on.

A job whose config has been edited is another job, and must not load this one's rescue.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import stat
import sys
import zlib
from typing import Any

from .. import interruptions

MAX_FILE_BYTES = 1 << 20
MAX_TOTAL_BYTES = 64 << 20
MAX_READ = 1000
MAX_WRITTEN = 64
_SYSTEM = (
    "/proc/",
    "/sys/",
    "/dev/",
    "/run/",
    "/usr/lib/",
    "/usr/share/",
    os.path.dirname(os.__file__),
)

first_folder = ""  # the working folder at the start, since a script may go on to one of its own
read: dict[str, list[float]] = {}  # by path: its checksum, size and time of change
written: dict[str, None] = {}
paused = False  # while a loop runs, since what it reads then is data
_total_bytes = 0


def is_scripts(path: str) -> bool:
    """Says whether a file belongs neither to the system nor to an installed package."""
    return not path.startswith(_SYSTEM) and "-packages/" not in path and "/.cache/" not in path


def describe(path: str) -> list[float] | None:
    """Returns None for anything but a small regular file."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                checksum = zlib.crc32(os.read(descriptor, MAX_FILE_BYTES))
            finally:
                os.close(descriptor)
            return [checksum, status.st_size, status.st_mtime]
    return None


def _note(caller: str, file: Any, mode: str = "r", *_: object, **__: object) -> None:
    global _total_bytes
    writes = mode.strip("rbt") != ""
    if isinstance(file, int) or (paused and not writes):
        return
    path = os.path.abspath(os.fsdecode(file))
    if not is_scripts(path):
        return
    if writes:
        written.pop(path, None)
        written[path] = None
        if len(written) > MAX_WRITTEN:
            del written[next(iter(written))]
    elif path not in read and path not in written and len(read) < MAX_READ:
        is_checkpoint = caller.endswith("torch/serialization.py")
        if not is_checkpoint and _total_bytes < MAX_TOTAL_BYTES and (found := describe(path)):
            read[path] = found
            _total_bytes += int(found[1])


class _NotingOpen:
    """Stands in for `open`. A function would bind as a method in a class, so it is an object."""

    def __init__(self) -> None:
        self._open = builtins.open
        functools.update_wrapper(self, builtins.open)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            _note(sys._getframe(1).f_code.co_filename, *arguments, **keywords)
        except Exception as error:
            interruptions.pass_on(error)
        return self._open(*arguments, **keywords)

    def __reduce__(self) -> str:
        return "open"


def install() -> None:
    builtins.open = io.open = _NotingOpen()
    sys.modules["_io"].open = io.open  # type: ignore[attr-defined]  # where pickle looks for it
