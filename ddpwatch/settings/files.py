"""Finds and reads the ddpwatch.toml of the project, the user and the machine."""

import contextlib
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ddpwatch.model import UsageError
from ddpwatch.settings import permissions, toml_text

NAME = "ddpwatch.toml"
VARIABLE = "DDPWATCH_CONFIG"  # the only file to read, or `off`
MACHINE_FOLDER = Path("/etc")
MAX_BYTES = 64 * 1024


@dataclass(frozen=True)
class SettingsFile:
    path: Path
    base: Path  # of its relative paths
    exposure: str | None  # how another user could change it
    texts: Mapping[str, str] = field(repr=False)  # by key, as a flag would give each value


def _project_file() -> Path | None:
    """Returns the nearest, going up from the working directory."""
    with contextlib.suppress(OSError):  # the working directory may have been deleted
        here = Path.cwd()
        for folder in (here, *here.parents):
            if os.path.lexists(path := folder / NAME):
                # What somebody has left in /tmp is no part of the projects below it.
                public = folder != here and folder.stat().st_mode & stat.S_IWOTH
                if not public or path.lstat().st_uid == os.geteuid():
                    return path
    return None


def usual_folders(environ: Mapping[str, str]) -> list[Path]:
    """Returns the user's, and then the machine's."""
    home = environ.get("HOME") or os.path.expanduser("~")
    user = Path(environ.get("XDG_CONFIG_HOME") or f"{home}/.config")
    return [folder for folder in (user, MACHINE_FOLDER) if folder.is_absolute()]


def _search(environ: Mapping[str, str]) -> dict[Path, Path]:
    """Returns each file, with its base.

    One that serves many projects is read as a flag would be.
    """
    found = {path: path.parent} if (path := _project_file()) else {}
    for folder in usual_folders(environ):
        for path in (folder / NAME, folder / "ddpwatch" / NAME):
            if os.path.lexists(path):
                found.pop(path, None)  # it is no project's, even if the job is started beside it
                found[path] = Path()
    return found


def _read(path: Path, base: Path) -> SettingsFile:
    try:
        # Without O_NONBLOCK, a FIFO would hold up the job for ever.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            opened = os.fstat(file.fileno())
            if not stat.S_ISREG(opened.st_mode):
                raise ValueError("it is a pipe or a device; put a plain file in its place")
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES // 1024} KiB; keep only settings in it")
        texts = toml_text.parse(data)
        return SettingsFile(path, base, permissions.exposure(path, opened), texts)
    except OSError as error:
        cause = "it is a folder" if os.path.isdir(path) else f"it can't be read ({error.strerror})"
        fix = f"put a file there that you can read, or set {VARIABLE}=off to use none"
        raise UsageError(f"{path}: {cause}; {fix}") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


def read_all(environ: Mapping[str, str]) -> list[SettingsFile]:
    """The file whose values win comes first."""
    chosen = environ.get(VARIABLE, "").strip()
    if chosen.lower() in ("off", "none", os.devnull):
        return []
    if chosen:
        return [_read(Path(os.path.expanduser(chosen)).absolute(), Path())]
    return [_read(path, base) for path, base in _search(environ).items()]
