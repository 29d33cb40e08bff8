"""Whose a snapshot is.

It belongs to one call in one job. The *key* holds what must be equal for any load, and is part of
the name of the job's folder. The *facts* must also be equal for a load in another run. Both hold
only digests of arguments and variables, which may be secrets.
"""

from __future__ import annotations

import os
import re
import sys
from time import time
from types import ModuleType
from typing import Any, Iterator

from .. import frames
from ..hooks import reads
from .call_sites import digest
from .state.models import torch

_PER_RANK_ARGUMENTS = ("--local_rank", "--local-rank")
_TASKS = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "LSB_JOBINDEX", "SGE_TASK_ID")
_VARIABLE = re.compile(rb"""["']([A-Za-z_]\w{0,80})["']""")
_SET_BY_LAUNCHERS = re.compile(r"RANK|WORLD|MASTER_|PORT|^(TORCH|DDPWATCH|PET_|PYTHON|CUDA|NCCL|_)")
# Other variables may differ from run to run, as a job's id or a scratch folder does.
_NAMES_AN_EXPERIMENT = re.compile(
    r"(^|_)(FOLD|SPLIT|SEED|TRIAL|EXP|EXPERIMENT|CONFIG|CFG|DATASET|MODEL|VARIANT|LR)(_|$)", re.I
)
_MAX_SEED = 1 << 32  # torch's own seeds are larger, and differ in each process
_KEY_WORDS = {
    "folder": "it ran in another folder",
    "arguments": "its arguments differ",
    "world": "its world size differs",
    "task": "it is another task",
    "call": "it is of another call",
    "layout": "its named objects or their shapes differ",
    "settings": "its optimizer's settings differ",
}


def script_arguments(restart_args: list[str]) -> list[str]:
    words = [word for word in sys.argv[1:] if not word.startswith(_PER_RANK_ARGUMENTS)]
    for start in reversed(range(len(words)) if restart_args else ()):
        if words[start : start + len(restart_args)] == restart_args:
            return words[:start] + words[start + len(restart_args) :]
    return words


def trial() -> list[object]:
    """Tells apart processes that train side by side with no process group."""
    process = getattr(sys.modules.get("multiprocessing"), "current_process", None)
    return [os.environ.get("RANK", "0"), process()._identity if process else ()]


def _own_sources() -> Iterator[str]:
    package = os.path.dirname(getattr(sys.modules.get("ddpwatch"), "__file__", None) or "/-/")
    for module in list(sys.modules.values()):
        # getattr would make a lazy module import something.
        is_module = issubclass(type(module), ModuleType)
        path = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        ours = isinstance(path, str) and path.startswith((frames.OURS, f"{package}/"))
        if isinstance(path, str) and path.endswith(".py") and not ours:
            yield os.path.abspath(path)


def _variables(sources: list[str]) -> dict[str, str]:
    """Digests the environment variables that the script's own source mentions."""
    names: set[bytes] = set()
    for path in sources:
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            text = file.read()
        if b"environ" in text or b"getenv" in text:
            names.update(_VARIABLE.findall(text))
    mentioned = (name for name in map(os.fsdecode, names) if not _SET_BY_LAUNCHERS.search(name))
    return {name: digest(os.environ[name]) for name in mentioned if name in os.environ}


class Identity:
    """Made on the training thread, at the call."""

    def __init__(
        self,
        call: dict[str, Any],
        layout: object,
        settings: object,
        world: int,
        restart_args: list[str],
    ) -> None:
        """`call` has its `site`, its loop `variables`, and its ordinals `repeat` and `nth`."""
        script = os.path.basename(sys.argv[0])
        arguments = script_arguments(restart_args)
        self.call = call
        key = {
            "folder": [
                reads.first_folder,
                os.path.normpath(os.path.join(reads.first_folder, sys.argv[0])),
            ],
            "arguments": arguments,
            "world": world,
            "task": [[os.environ.get(name) for name in _TASKS], trial() if world == 1 else None],
            "call": [call["site"], call["repeat"]],
            "layout": layout,
            "settings": settings,
        }
        self.key = {name: digest(value) for name, value in key.items()}
        stem = re.sub(r"[^\w-]", "_", os.path.splitext(script)[0], flags=re.ASCII)[:40] or "job"
        self.family = f"{stem}.{digest([os.geteuid(), script, call['variables'], call['nth']], 8)}"
        self.prefix = f"{digest([os.geteuid(), script, call['variables'], self.key])}"
        sources = {p: reads.describe(p) for p in filter(reads.is_scripts, set(_own_sources()))}
        named = [os.path.abspath(word.rpartition("=")[2]) for word in arguments if "\0" not in word]
        configs = {p: reads.describe(p) for p in named if p.endswith((".yaml", ".yml", ".toml"))}
        files = {**configs, **reads.read, **sources}
        seed = torch().initial_seed()
        self.facts: dict[str, Any] = {
            "key": self.key,
            "files": {path: found for path, found in sorted(files.items()) if found},
            "variables": _variables([path for path, found in sources.items() if found]),
            "seed": seed if seed < _MAX_SEED else None,
        }
        self.began = time()

    def key_differences(self, key: dict[str, str]) -> list[str]:
        return [words for name, words in _KEY_WORDS.items() if key.get(name) != self.key[name]]

    def changed_variables(self, facts: dict[str, Any], *, only_experiments: bool) -> list[str]:
        then = facts["variables"]
        now = self.facts["variables"]
        names = sorted(name for name in {*then, *now} if then.get(name) != now.get(name))
        return [name for name in names if not only_experiments or _NAMES_AN_EXPERIMENT.search(name)]

    def changed_files(self, facts: dict[str, Any], began: float) -> list[str]:
        """Lists the files that have been edited, or that are read in the place of others."""
        then = facts["files"]
        now = self.facts["files"]
        edited = [path for path in then if path in now and then[path][:2] != now[path][:2]]
        dropped = {os.path.splitext(path)[1] for path in then.keys() - now.keys()} - {".py"}
        # A file that is newer than the earlier run may be that run's own cache or log.
        older = (path for path in now.keys() - then.keys() if now[path][2] < began)
        return edited + sorted(path for path in older if os.path.splitext(path)[1] in dropped)
