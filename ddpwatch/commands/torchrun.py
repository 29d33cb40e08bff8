"""`ddpwatch torchrun ARGS`: torchrun, with our loop in place of its agent's."""

import contextlib
import gc
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ddpwatch import settings
from ddpwatch.jobs import probe_folder
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.jobs.standby import pool
from ddpwatch.jobs.torchrun import command_line
from ddpwatch.model import Exit, UsageError
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.settings import Settings, flags
from ddpwatch.settings.options import MAX_RESTARTS, PASS_EXIT_CODE
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.run import Watchdog

if TYPE_CHECKING:
    from ddpwatch.jobs.torchrun.job import TorchrunJob

_PAST_SETUP = 5  # collectives; DDP's constructor makes fewer


def _under_way(heartbeats: Heartbeats) -> bool:
    beats = filter(None, map(heartbeats.read, heartbeats.senders()[0]))
    return any(b.steps or b.heartbeats or (b.collectives or 0) >= _PAST_SETUP for b in beats)


def _watch(context: RunContext, job: "TorchrunJob", reaper: Reaper) -> int:
    heartbeats = Heartbeats(job.probe)
    job.restart_args = context.settings.restart_args
    with contextlib.ExitStack() as stack:
        if context.settings.warm_restart and (reason := pool.unusable(job.arguments)):
            context.emit(pool.unavailable(reason))
        elif context.settings.warm_restart:
            job.standbys = pool.Standbys(job.probe, lambda: _under_way(heartbeats), context.emit)
            stack.callback(job.standbys.close)
        return Watchdog(context, Target(job, reaper, heartbeats)).run()


def _load(given: dict[str, str], arguments: Namespace) -> Settings:
    """Also settles `arguments.max_restarts`: torchrun's flag and variable win over ours."""
    if arguments.max_restarts is not None:
        given = {**given, MAX_RESTARTS: str(max(0, arguments.max_restarts))}
    loaded = settings.load(given, os.environ)
    if loaded.pass_exit_code and PASS_EXIT_CODE in given:
        raise UsageError(f"{PASS_EXIT_CODE} needs `ddpwatch run`: each rank has its own exit code")
    arguments.max_restarts = loaded.max_restarts
    return replace(loaded, pass_exit_code=False)


def main(words: list[str], given: dict[str, str], own_help: Callable[[], str]) -> int:
    if (restarts := given.pop(MAX_RESTARTS, None)) is not None:
        words = [f"--max-restarts={restarts}", *words]
    if not any(flags.find(word) or word in ("-h", "--help") for word in words):
        settings.load(given, os.environ)  # a mistake here need not wait for torch's import
    gc.disable()  # torch's objects live for ever, so searching them only delays the ranks
    try:
        arguments = command_line.parse(words, given, own_help)
        from ddpwatch.jobs.torchrun.job import launch
    finally:
        gc.freeze()
        gc.enable()
    loaded = _load(given, arguments)
    signals = Signals()
    reaper = Reaper()
    context = RunContext(Mode.TORCHRUN, loaded, ["torchrun", *words], signals)
    with context, probe_folder.guarded_folder() as probe:
        return launch(arguments, probe, signals, lambda job: _watch(context, job, reaper))
    return Exit.FAILED
