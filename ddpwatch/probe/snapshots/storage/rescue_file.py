"""Reads a rescue.pt that stands alone: one from an earlier release, or one that was saved again.

The zip file's comment says whose it is. A file with no comment is taken by its contents alone.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import shlex
import sys
import zipfile
from typing import Any

from ...protocol import RescueRequest
from .. import identity
from ..peers import Peers
from ..state import models
from ..state.encoding import SavedTensor
from ..state.models import is_module, is_optimizer, torch
from . import parts
from .parts import RescueError

FORMAT = 1


def _job_digest(objects: dict[str, Any], restart_args: list[str], alone: bool) -> str:
    """Computes the `job` that the comment of such a file has."""
    facts: list[object] = [os.path.basename(sys.argv[0]), identity.script_arguments(restart_args)]
    if alone:
        facts += identity.trial()
    for name, thing in sorted(objects.items()):
        if is_optimizer(thing):
            thing = models.wrapped_optimizers(thing)[-1]
            numbers = {k: v for k, v in thing.defaults.items() if isinstance(v, (float, tuple))}
            facts.append((name, type(thing).__name__, sorted(numbers.items())))
        elif name == "model" and is_module(thing):
            facts.append([tuple(parameter.shape) for parameter in thing.parameters()])
    return hashlib.sha256(repr(facts).encode(errors="replace")).hexdigest()[:24]


def _comment(path: str) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            return dict(json.loads(archive.comment or b"{}"))
    except (OSError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise parts.damaged(path, type(error).__name__) from None


def _load(source: Any, path: str) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(source) as archive:  # torch.load does not check the sums
            bad = any(entry.CRC for entry in archive.infolist()) and archive.testzip()
        if not isinstance(source, str):
            source.seek(0)
        mapped = isinstance(source, str)
        state = bad or torch().load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:
        raise parts.damaged(path, type(error).__name__) from None
    if bad:
        raise parts.damaged(path, f"a checksum is wrong, in {bad}")
    if not isinstance(state, dict) or {type(state.get(k)) for k in ("format", "step")} != {int}:
        raise parts.damaged(path, "it has no `format` and `step`")
    if state["format"] != FORMAT:
        raise RescueError(f"{path} has format {state['format']}; upgrade ddpwatch to read it")
    return state


def _fits(state: dict[str, Any], objects: dict[str, Any]) -> bool:
    model = objects.get("model")
    if not objects.keys() <= state.keys() or not is_module(model):
        return objects.keys() <= state.keys()
    live = models.unwrap(model).state_dict()
    keys = models.plain_keys(models.unwrap(model), list(live))
    shapes = {key: getattr(value, "shape", None) for key, value in zip(keys, live.values())}
    return shapes == {key: getattr(value, "shape", None) for key, value in state["model"].items()}


def _as_saved(value: Any) -> Any:
    if isinstance(value, dict):
        return type(value)({key: _as_saved(item) for key, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(map(_as_saved, value))
    return SavedTensor(value, "cpu") if torch().is_tensor(value) else value


class RescueFile:
    """After `find`, `state` is the file's contents if there is one for this job."""

    def __init__(self, peers: Peers, objects: dict[str, Any], settings: RescueRequest) -> None:
        self._peers = peers
        self._objects = objects
        self._settings = settings
        self.state: dict[str, Any] | None = None
        self.path = ""
        self.news: str | None = None

    def find(self, folder: str) -> None:
        """Every rank must call it. The ranks of a node that lacks the file are sent it."""
        error = None
        try:
            self._read_own(folder)
        except RescueError as damage:
            error = str(damage)
        own = self.state["step"] if self.state else -1
        size = os.path.getsize(self.path) if self.state else 0
        error, step, source, size, lacking = self._peers.decide([error, own, size], _newest)
        if error:
            raise RescueError(error)
        if own != step:
            data = b"".join(self._peers.receive("rescue.pt", size))
            self.state = _load(io.BytesIO(data), f"of rank {source}")
        elif lacking and self._peers.rank == source:
            with open(self.path, "rb") as file:
                self._peers.send("rescue.pt", parts.chunks_of(file.fileno(), size), lacking)
        self.state = self.state and _as_saved(self.state)

    def _read_own(self, folder: str) -> None:
        settings = self._settings
        if given := settings.get("file"):
            parts.check_private(given)
            self.state = _load(given, given)
            self.path = given
            return
        job = _job_digest(
            self._objects, list(settings.get("restart_args", [])), self._peers.size == 1
        )
        names = (n for n in parts.names_in(folder) if n.startswith("rescue") and n.endswith(".pt"))
        for path in (f"{folder}/{name}" for name in sorted(names, reverse=True)):
            comment = _comment(path) if os.access(path, os.R_OK) else {"folder": "another user's"}
            if "folder" in comment:  # a copy of what is in a job's folder
                continue
            if comment.get("job", job) == job:
                parts.check_private(path)
                if _fits(state := _load(path, path), self._objects):
                    self.state = state
                    self.path = path
                    self.news = None
                    return
            self.news = (
                f"{path} is another job's, since its script, arguments, model or optimizer differ."
                f" It is kept. To go on from it anyway, add --resume-from {shlex.quote(path)}"
            )


def _newest(offers: list[list[Any]]) -> list[Any]:
    steps = [step for _, step, _ in offers]
    source = steps.index(max(steps))
    error = next((error for error, _, _ in offers if error), None)
    return [error, steps[source], source, offers[source][2], len(steps) - steps.count(max(steps))]
