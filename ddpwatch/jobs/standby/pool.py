"""--warm-restart: while one attempt trains, keeps a standby for each rank of the next."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddpwatch import masking, text
from ddpwatch.jobs.standby.process import RankLaunchSpec, Standby
from ddpwatch.jobs.standby.rank import import_recorder
from ddpwatch.model import Event, EventName
from ddpwatch.probe.system.memory_limits import ADDRESS_SPACE, MemoryLimits

MIN_FREE_BYTES = 1 << 30  # for each standby, which uses about a quarter of this
_SOURCE = Path(__file__).with_name("rank")
_PACKAGE = "_ddpwatch_standby"


def unusable(arguments: argparse.Namespace) -> str | None:
    """Says why this torchrun job can have no standbys."""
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
class _LocalRank:
    """One local rank, in the current attempt."""

    spec: RankLaunchSpec
    pid: int
    standby: Standby | None = None
    refusal: str | None = None


class Standbys:
    """The pool of standbys, which `TorchrunJob` drives from the watchdog's loop.

    A standby that fails costs only a cold start, and an event says why.
    """

    def __init__(
        self, probe: Path, under_way: Callable[[], bool], emit: Callable[[Event], None]
    ) -> None:
        self._folder = probe / "warm"
        self._under_way = under_way
        self._emit = emit
        self._hook = self._folder / "sitecustomize.py"
        self._ranks: list[_LocalRank] = []
        self._wanted = self._training = self._announced = False
        self._next_poll = 0.0

    @contextlib.contextmanager
    def taking_over(self, added: Sequence[str], *, last: bool) -> Iterator[None]:
        """While torch starts an attempt's ranks, give it standbys in place of new processes.

        The next attempt's ranks will have the arguments `added`.
        """
        from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

        before = self._ranks
        self._ranks = []
        reasons: list[str | None] = []
        start_cold = SubprocessHandler._popen
        hooked = self._install()

        def popen(handler: Any, args: Sequence[str], env: dict[str, str]) -> Any:
            if hooked:
                env = {**env, "PYTHONPATH": f"{self._folder}{os.pathsep}{env['PYTHONPATH']}"}
            files = {1: handler._stdout, 2: handler._stderr}
            spec = RankLaunchSpec(tuple(args), env, {n: f.fileno() for n, f in files.items() if f})
            standby = None
            if before:
                rank = before.pop(0)
                reasons.append(self._promote(rank, spec))
                standby = None if reasons[-1] else rank.standby
            process = standby.process if standby else start_cold(handler, args, env)
            self._ranks.append(_LocalRank(replace(spec, command=(*args, *added)), process.pid))
            return process

        SubprocessHandler._popen = popen
        try:
            yield
        finally:
            SubprocessHandler._popen = start_cold
            _dismiss(before)
        self._wanted = not last
        self._training = False
        self._announced = False
        if warm := reasons.count(None):
            message = f"started {text.count(warm, 'rank')} warm, with torch already imported"
            self._emit(Event(EventName.WARM_RESTART, message, {"count": warm}))
        if cold := [reason for reason in reasons if reason]:
            self._emit_cold_start(len(cold), cold[0])

    def _emit_cold_start(self, count: int, reason: str) -> None:
        message = f"started {text.count(count, 'rank')} cold: {reason}"
        self._emit(Event(EventName.COLD_RESTART, message, {"count": count, "reason": reason}))

    def _install(self) -> bool:
        try:
            if not self._hook.exists():
                package = shutil.copytree(_SOURCE, self._folder / _PACKAGE, dirs_exist_ok=True)
                (self._folder / "ranks").mkdir(exist_ok=True)
                (package / "sitecustomize.py").rename(self._hook)
        except OSError:
            return False
        return True

    def _read(self, rank: _LocalRank, suffix: str) -> Any:
        try:
            return json.loads((self._folder / f"ranks/{rank.pid}.{suffix}").read_bytes())
        except (OSError, ValueError):
            return None

    def _obstacle(self, contexts: dict[str, import_recorder.ImportContext] | None) -> str | None:
        """Says why the rank can't start warm, as far as can be told without importing torch."""
        # Where Python skips the hook, a standby would run the script.
        if contexts is None or not self._hook.exists():
            return f"a rank's record in {self._folder} is missing"
        if "torch" not in contexts:
            return "the rank's own process has not imported torch"
        return import_recorder.obstacle("torch", contexts["torch"])

    def _promote(self, rank: _LocalRank, spec: RankLaunchSpec) -> str | None:
        """Makes the rank's standby the new rank, or returns why it can't be."""
        contexts = self._read(rank, "json")
        reason = rank.refusal or self._obstacle(contexts)
        if reason or not rank.standby:
            _dismiss([rank])
            return reason or "no standby was ready: training had not got under way"
        return rank.standby.promote(spec, contexts)

    def poll(self) -> None:
        """Starts and checks standbys. Call it often while the attempt runs."""
        if time.monotonic() < self._next_poll:
            return
        self._next_poll = time.monotonic() + (2.0 if self._announced else 0.5)
        try:
            self.report_late()
            self._training = self._training or (self._wanted and self._under_way())
            if self._training:
                for rank in self._ranks:
                    self._prepare(rank)
                self._announce()
        except Exception as error:  # the job is healthy, and needs none of this
            self._wanted = self._training = False
            self.close()
            for rank in self._ranks:
                rank.refusal = masking.redact(repr(error))
            self._emit(unavailable(masking.redact(repr(error))))

    def report_late(self) -> None:
        """Emit events for warm ranks that found the preload unusable when they imported torch."""
        for rank in self._ranks:
            if late := self._read(rank, "late"):
                (self._folder / f"ranks/{rank.pid}.late").unlink(missing_ok=True)
                reason = late["reason"]
                if late["cold"]:
                    self._emit_cold_start(1, reason)
                else:
                    self._emit(unavailable(f"{reason} (this attempt began warm without it)"))

    def _prepare(self, rank: _LocalRank) -> None:
        if rank.refusal:
            return
        if not rank.standby or len(rank.standby.stages) < len(import_recorder.STAGES):
            contexts = self._read(rank, "json") or {}
            # A rank may make progress before it has imported all that it will.
            if "torch" in contexts and not (rank.standby and rank.standby.stages == set(contexts)):
                _dismiss([rank])
                rank.refusal = self._obstacle(contexts) or self._memory_shortage()
                self._announced = False
                if not rank.refusal:
                    rank.standby = Standby(rank.spec, contexts)
        if rank.standby and not rank.refusal:
            rank.standby.poll()
            rank.refusal = rank.standby.refusal
        if rank.refusal:
            _dismiss([rank])
            if sum(bool(other.refusal) for other in self._ranks) == 1:
                self._emit(unavailable(rank.refusal))

    def _memory_shortage(self) -> str | None:
        limits = MemoryLimits(os.getpid()).read()
        free = min((limit.free for limit in limits if limit.name != ADDRESS_SPACE), default=0)
        if free >= MIN_FREE_BYTES * len(self._ranks):
            return None
        return f"only {free / 2**30:.1f} GiB of memory is free, and it takes 1 GiB for each rank"

    def _announce(self) -> None:
        if not self._announced and all(p.standby and p.standby.ready for p in self._ranks):
            self._announced = True
            count = len(self._ranks)
            message = f"{text.count(count, 'standby')} ready for a warm restart"
            self._emit(Event(EventName.STANDBY_READY, message, {"count": count}))

    def close(self) -> None:
        _dismiss(self._ranks)


def _dismiss(ranks: Sequence[_LocalRank]) -> None:
    for rank in ranks:
        if rank.standby:
            rank.standby.dismiss()
        rank.standby = None
