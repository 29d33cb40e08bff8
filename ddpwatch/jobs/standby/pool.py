"""--warm-restart: while one attempt trains, keeps a standby for each rank of the next."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ddpwatch import text
from ddpwatch.jobs.standby.memory import free_memory
from ddpwatch.jobs.standby.process import Recipe, Standby
from ddpwatch.jobs.standby.rank import import_recorder
from ddpwatch.model import Event, EventName

MEMORY_BYTES = 1 << 30  # that must be free for each standby, which takes about a quarter of it
_SOURCE = Path(__file__).with_name("rank")


def unusable(arguments: argparse.Namespace) -> str | None:
    """Why this torchrun job can have no standbys."""
    if arguments.run_path:
        return "--run-path starts the ranks through multiprocessing"
    if arguments.no_python:
        return "with --no-python, the ranks are not known to be Python"
    if os.environ.get("PYTHON_EXEC", sys.executable) != sys.executable:
        return "PYTHON_EXEC names another program than ddpwatch's own Python"
    if not arguments.max_restarts:
        return "--max-restarts is 0"
    return None


def unavailable(reason: str) -> Event:
    message = f"--warm-restart can't be used, so any restart will be cold: {reason}"
    return Event(EventName.STANDBY_UNAVAILABLE, message, {"reason": reason})


@dataclass
class _Place:
    """One local rank, in the current attempt."""

    recipe: Recipe
    pid: int
    standby: Standby | None = None
    refusal: str | None = None


class Standbys:
    def __init__(
        self, probe: Path, under_way: Callable[[], bool], say: Callable[[Event], None]
    ) -> None:
        self._folder, self._under_way, self._say = probe / "warm", under_way, say
        self._places: list[_Place] = []
        self._wanted = self._training = self._announced = False
        self._next_turn = 0.0

    @contextlib.contextmanager
    def taking_over(self, *, last: bool) -> Iterator[None]:
        """While torch starts an attempt's ranks, give it standbys in place of new processes."""
        from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

        before, self._places = self._places, []
        reasons: list[str | None] = []
        start_cold, hooked = SubprocessHandler._popen, self._install()

        def popen(handler: Any, args: Sequence[str], env: dict[str, str]) -> Any:
            if hooked:
                env = {**env, "PYTHONPATH": f"{self._folder}{os.pathsep}{env['PYTHONPATH']}"}
            files = {1: handler._stdout, 2: handler._stderr}
            recipe = Recipe(args, env, {n: file.fileno() for n, file in files.items() if file})
            process = self._call(before.pop(0), recipe, reasons) if before else None
            process = process or start_cold(handler, args, env)
            self._places.append(_Place(recipe, process.pid))
            return process

        SubprocessHandler._popen = popen
        try:
            yield
        finally:
            SubprocessHandler._popen = start_cold
            _dismiss(before)
        self._wanted, self._training, self._announced = not last, False, False
        if warm := reasons.count(None):
            message = f"started {text.count(warm, 'rank')} warm, with torch already imported"
            self._say(Event(EventName.WARM_RESTART, message, {"count": warm}))
        if cold := [reason for reason in reasons if reason]:
            self._say_cold(len(cold), cold[0])

    def _say_cold(self, count: int, reason: str) -> None:
        message = f"started {text.count(count, 'rank')} cold: {reason}"
        self._say(Event(EventName.COLD_RESTART, message, {"count": count, "reason": reason}))

    def _install(self) -> bool:
        try:
            if not (self._folder / "sitecustomize.py").exists():
                shutil.copytree(_SOURCE, self._folder / "_ddpwatch_standby", dirs_exist_ok=True)
                (self._folder / "ranks").mkdir(exist_ok=True)
                (self._folder / "_ddpwatch_standby/sitecustomize.py").rename(
                    self._folder / "sitecustomize.py"
                )
        except OSError:
            return False
        return True

    def _read(self, place: _Place, suffix: str) -> Any:
        try:
            return json.loads((self._folder / f"ranks/{place.pid}.{suffix}").read_bytes())
        except (OSError, ValueError):
            return None

    def _obstacle(self, scenes: dict[str, import_recorder.Scene] | None) -> str | None:
        """What can be told without importing torch."""
        # Where Python skips the hook, a standby would run the script.
        if scenes is None or not (self._folder / "sitecustomize.py").exists():
            return f"a rank's record in {self._folder} is missing"
        if "torch" not in scenes:
            return "the rank's own process has not imported torch"
        return import_recorder.obstacle("torch", scenes["torch"])

    def _call(
        self, place: _Place, recipe: Recipe, reasons: list[str | None]
    ) -> subprocess.Popen[bytes] | None:
        scenes = self._read(place, "json")
        reason = place.refusal or self._obstacle(scenes)
        if reason or not place.standby:
            _dismiss([place])
            reasons.append(reason or "no standby was ready: training had not got under way")
            return None
        reasons.append(place.standby.call(recipe, scenes))
        return None if reasons[-1] else place.standby.process

    def tend(self) -> None:
        """Call it often, while the attempt runs."""
        if time.monotonic() < self._next_turn:
            return
        self._next_turn = time.monotonic() + (2.0 if self._announced else 0.5)
        try:
            self.report()
            self._training = self._training or (self._wanted and self._under_way())
            if self._training:
                for place in self._places:
                    self._prepare(place)
                self._announce()
        except Exception as error:  # the job is healthy, and needs none of this
            self._wanted = self._training = False
            self.close()
            for place in self._places:
                place.refusal = text.redact(repr(error))
            self._say(unavailable(text.redact(repr(error))))

    def report(self) -> None:
        """Speak for warm ranks that found, at their own import, that they should not be."""
        for place in self._places:
            if late := self._read(place, "late"):
                (self._folder / f"ranks/{place.pid}.late").unlink(missing_ok=True)
                if late["cold"]:
                    self._say_cold(1, late["reason"])
                else:
                    self._say(unavailable(f"{late['reason']} (this attempt began warm without it)"))

    def _prepare(self, place: _Place) -> None:
        if place.refusal:
            return
        if not place.standby or len(place.standby.stages) < len(import_recorder.STAGES):
            scenes = self._read(place, "json") or {}
            # A rank may make progress before it has imported all that it will.
            if "torch" in scenes and not (place.standby and place.standby.stages == set(scenes)):
                _dismiss([place])
                place.refusal, self._announced = self._obstacle(scenes) or self._no_room(), False
                if not place.refusal:
                    place.standby = Standby(place.recipe, scenes)
        if place.standby and not place.refusal:
            place.standby.poll()
            place.refusal = place.standby.refusal
        if place.refusal:
            _dismiss([place])
            if sum(bool(other.refusal) for other in self._places) == 1:
                self._say(unavailable(place.refusal))

    def _no_room(self) -> str | None:
        free = free_memory()
        if free >= MEMORY_BYTES * len(self._places):
            return None
        return f"only {free / 2**30:.1f} GiB of memory is free, and it takes 1 GiB for each rank"

    def _announce(self) -> None:
        if not self._announced and all(p.standby and p.standby.ready for p in self._places):
            self._announced, count = True, len(self._places)
            message = f"{text.count(count, 'standby')} ready for a warm restart"
            self._say(Event(EventName.STANDBY_READY, message, {"count": count}))

    def close(self) -> None:
        _dismiss(self._places)


@runtime_checkable
class Launcher(Protocol):
    """A job whose ranks torch's agent starts."""

    arguments: argparse.Namespace
    probe: Path
    standbys: Standbys | None


def _dismiss(places: Sequence[_Place]) -> None:
    for place in places:
        if place.standby:
            place.standby.dismiss()
        place.standby = None
