"""Imports torch ahead of the script, and knows when that is not the same as the script's import."""

import contextlib
import ctypes
import importlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

from . import import_recorder
from .import_recorder import Changes, ImportContext
from .priority import ImportThrottle

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class PreloadStage:
    """What one import read and did. Its effects are replayed at the script's own import."""

    read: set[str]
    variables: Changes
    output: dict[int, bytes]


@contextlib.contextmanager
def _recording_env_reads() -> Iterator[set[str]]:
    read: set[str] = set()
    environ_class: Any = type(os.environ)
    look_up = environ_class.__getitem__

    def recording(self: object, name: str | bytes) -> Any:
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # these read all of them
            read.add(os.fsdecode(name))
        return look_up(self, name)

    environ_class.__getitem__ = recording
    yield read
    environ_class.__getitem__ = look_up


def _memfd() -> int:
    """Avoids os.memfd_create, which a Python built for an old glibc, such as conda's, lacks."""
    number: int = ctypes.CDLL(None).memfd_create(b"output", 1)  # MFD_CLOEXEC
    if number < 0:
        raise OSError("memfd_create failed")
    return number


@contextlib.contextmanager
def _holding_output() -> Iterator[dict[int, bytes]]:
    held: dict[int, bytes] = {}
    files = {number: (os.dup(number), _memfd()) for number in (1, 2)}
    for number, (_, memory) in files.items():
        os.dup2(memory, number)
    yield held
    for number, (real, memory) in files.items():
        held[number] = os.pread(memory, 1 << 20, 0)
        os.dup2(real, number)
        os.close(real)
        os.close(memory)


def _opened_gpu() -> bool:
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith(_GPU_DEVICES):
                return True
    return False


def _stamp(file: str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class Preload:
    """Imports the named modules on a standby's main thread, and records what each depended on."""

    def __init__(self, names: list[str]) -> None:
        self.stages: dict[str, PreloadStage] = {}
        self._path = set(sys.path)
        before = set(sys.modules)
        throttle = ImportThrottle()
        sys.meta_path.insert(0, throttle)
        for name in names:
            environment = dict(os.environ)
            with _holding_output() as output, _recording_env_reads() as read:
                importlib.import_module(name)
            changed = import_recorder.changes(environment, os.environ)
            self.stages[name] = PreloadStage(read, changed, output)
            if _opened_gpu():
                raise RuntimeError(f"importing {name} opens the GPU here")
        sys.meta_path.remove(throttle)
        modules = dict(sys.modules)
        specs = {n: getattr(m, "__dict__", {}).get("__spec__") for n, m in modules.items()}
        files = {
            name: spec.origin
            for name, spec in specs.items()
            if name not in before and spec and spec.has_location and spec.name == name
        }
        self._packages = {name: file for name, file in files.items() if "." not in name}
        # An installer rewrites a whole package, so for installed ones its top file is enough.
        installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
        self._stamps = {
            file: _stamp(file)
            for name, file in files.items()
            if name in self._packages or not file.startswith(installed)
        }

    def stale(self) -> str | None:
        edited = next((file for file, stamp in self._stamps.items() if _stamp(file) != stamp), None)
        return edited and f"{edited} has changed since it was imported"

    def obstacle(self, name: str, context: ImportContext) -> str | None:
        if name not in self.stages:
            return None
        own = [pair for stage in self.stages.values() for pair in stage.variables.items()]
        variables = dict(pair for pair in context["variables"].items() if pair not in own)
        context = {**context, "variables": variables}
        if reason := import_recorder.obstacle(name, context, self.stages[name].read):
            return reason
        return self._shadowed(context["path"]) if name == import_recorder.STAGES[0] else None

    def _shadowed(self, path: list[str]) -> str | None:
        """Finds a preloaded package that a folder added to sys.path since would have shadowed."""
        names = set()
        for folder in set(path) - self._path:
            with contextlib.suppress(OSError):
                names |= {entry.partition(".")[0] for entry in os.listdir(folder)}
        for name in sorted(names & self._packages.keys()):
            file = self._packages[name]
            found = getattr(PathFinder.find_spec(name, path), "origin", None)
            if found and found != file and os.path.realpath(found) != os.path.realpath(file):
                return f"the script's {found} takes the place of the {name} that torch imports"
        return None
