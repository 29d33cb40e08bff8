"""Keeps what a standby imported out of sys.modules, until the script's own `import` asks for it."""

import contextlib
import copy
import importlib.util
import json
import os
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import import_recorder
from .import_recorder import STAGES, ImportRecorder
from .preload import Preload


class PreloadedImporter(ImportRecorder):
    """Serves preloaded modules on the importing thread, or re-executes the rank to start cold."""

    def __init__(self, folder: str, preload: Preload) -> None:
        self._cold_environment = dict(os.environ)
        self._cwd = os.getcwd()
        super().__init__(folder)
        self._preload = preload
        names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
        self._submodules = {name: sys.modules.pop(name) for name in names}
        self._stages = {name: self._submodules.pop(name) for name in preload.stages}
        vars(self._stages["torch"]).pop("_dynamo", None)  # torch imports it on first use

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if name not in self._stages:
            return super().find_spec(name)
        real: Any = self._stages[name].__spec__
        spec = copy.copy(real)
        spec.loader = _PreloadedLoader(self, real)
        return spec

    def hand_over(self, name: str) -> ModuleType:
        reason = None
        with contextlib.suppress(Exception):
            reason = self._preload.obstacle(name, self._record(name))
        # Don't re-execute a forked child, or a script that first imports torch while it exits.
        if reason and os.getpid() == self._pid and not getattr(threading, "_SHUTTING_DOWN", False):
            self._start_cold(name, reason)
        sys.modules.update(self._submodules)
        self._submodules = {}
        stage = self._preload.stages[name]
        import_recorder.apply(stage.variables)
        for number, output in stage.output.items():
            with contextlib.suppress(OSError):
                os.write(number, output)
        return self._stages.pop(name)

    def _start_cold(self, name: str, reason: str) -> None:
        """The script has changed something that the import depends on since the last attempt."""
        # By the second stage the rank may have joined its group, and can't do that twice.
        in_time = name == STAGES[0]
        self._write("late", json.dumps({"reason": reason, "cold": in_time}))
        if in_time:
            with contextlib.suppress(OSError):
                os.chdir(self._cwd)
                os.sched_setaffinity(0, self._cpus)
            os.execve(sys.executable, sys.orig_argv, self._cold_environment)


class _PreloadedLoader:
    def __init__(self, importer: PreloadedImporter, real: ModuleSpec) -> None:
        self._importer = importer
        self._real = real

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._importer.hand_over(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._real
        # The probe adds its optimizer hook during some later import, and there may be none.
        importlib.util.find_spec("_ddpwatch_nothing")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real.loader, name)
