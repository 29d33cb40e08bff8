"""Records what a rank's script has changed by the time that torch is imported."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

# Each import costs seconds. DDP's constructor and the optimizers import the second.
STAGES = ("torch", "torch._dynamo")
# What native libraries may read as they are loaded. Python's own reads are observed.
_READ_ON_LOAD = re.compile(
    r"(TORCH|PYTORCH|ATEN|C10|CAFFE2|GLOG|KINETO|THP|MIMALLOC|NPY|NUMPY|TQDM"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|BLIS|DNNL|ONEDNN|CUDA|CUBLAS|CUDNN|HIP|HSA|ROCR)_"
)

Changes = dict[str, str | None]  # None for a variable that was removed


class ImportContext(TypedDict):
    """A rank's changed variables, sys.path and CPU pinning when it imports one of STAGES."""

    variables: Changes
    path: list[str]
    pinned: bool


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = {*before, *after}
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def apply(changed: Changes) -> None:
    for name, value in changed.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def read_on_import(stage: str, names: Collection[str], observed: Collection[str]) -> str:
    """Returns those of `names` that the stage's import reads, as a list for a message."""
    native = set(filter(_READ_ON_LOAD.match, names)) if stage == STAGES[0] else ()
    return ", ".join(sorted(name for name in names if name in observed or name in native))


def obstacle(stage: str, context: ImportContext, observed: Collection[str] = ()) -> str | None:
    """Says why an import made before the script ran would differ from the script's own."""
    if names := read_on_import(stage, context["variables"], observed):
        advice = "set that in the shell instead"
        return f"the script sets {names}, which {stage} reads on import; {advice}"
    if context["pinned"] and stage == STAGES[0]:
        return "the script chooses its CPUs before it imports torch, which counts them on import"
    return None


def remove_from_pythonpath(folder: str) -> None:
    """Take the hook off PYTHONPATH: neither the script nor its children have a use for it."""
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].removeprefix(folder + os.pathsep)


class ImportRecorder:
    """An import finder that finds nothing, but saves each stage's ImportContext for the pool."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._contexts: dict[str, ImportContext] = {}
        self._cpus = os.sched_getaffinity(0)
        remove_from_pythonpath(folder)
        self._environment = dict(os.environ)

    def install(self) -> None:
        self._write("json", json.dumps(self._contexts))
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if name in STAGES and name not in sys.modules:
            with contextlib.suppress(Exception):
                self._record(name)

    def invalidate_caches(self) -> None:
        """importlib calls this on every finder."""

    def _record(self, stage: str) -> ImportContext:
        self._contexts[stage] = ImportContext(
            variables=changes(self._environment, os.environ),
            path=[os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            pinned=os.sched_getaffinity(0) != self._cpus,
        )
        self._write("json", json.dumps(self._contexts))
        return self._contexts[stage]

    def _write(self, suffix: str, content: str) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must not overwrite the rank's record
        path = os.path.join(self._folder, "ranks", f"{self._pid}.{suffix}")
        with contextlib.suppress(OSError):
            with open(f"{path}.tmp", "w", encoding="ascii") as file:
                file.write(content)
            os.replace(f"{path}.tmp", path)
