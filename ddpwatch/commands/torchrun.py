"""`ddpwatch torchrun ARGS`: torchrun, with our loop in place of its agent's."""

import contextlib
import gc
import os
from typing import TYPE_CHECKING

from ddpwatch import settings
from ddpwatch.jobs import probe_folder
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.jobs.standby import pool
from ddpwatch.jobs.torchrun import command_line
from ddpwatch.model import Exit
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.run import Watchdog

if TYPE_CHECKING:
    from ddpwatch.jobs.torchrun.job import TorchrunJob

_PAST_SETUP = 5  # collectives; DDP's constructor makes fewer


def _under_way(heartbeats: Heartbeats) -> bool:
    beats = filter(None, map(heartbeats.read, heartbeats.senders()[0]))
    return any(b.steps or b.heartbeats or (b.collectives or 0) >= _PAST_SETUP for b in beats)


def _watch(context: RunContext, job: "TorchrunJob", reaper: Reaper) -> int:
    heartbeats, job.restart_args = Heartbeats(job.probe), context.settings.restart_args
    with contextlib.ExitStack() as stack:
        if context.settings.warm_restart and (reason := pool.unusable(job.arguments)):
            context.emit(pool.unavailable(reason))
        elif context.settings.warm_restart:
            job.standbys = pool.Standbys(job.probe, lambda: _under_way(heartbeats), context.emit)
            stack.callback(job.standbys.close)
        return Watchdog(context, Target(job, reaper, heartbeats)).run()


def main(words: list[str], given: dict[str, str]) -> int:
    if (restarts := given.pop(settings.MAX_RESTARTS, None)) is not None:
        words = [f"--max-restarts={restarts}", *words]
    environ = {**os.environ, "DDPWATCH_MAX_RESTARTS": ""}  # torchrun's is PET_MAX_RESTARTS
    settings.load(given, environ)  # a mistake here need not wait for torch's import
    gc.disable()  # torch's objects live for ever, so searching them only delays the ranks
    try:
        arguments = command_line.parse(words, given)
        from ddpwatch.jobs.torchrun.job import launch
    finally:
        gc.freeze()
        gc.enable()
    signals, reaper = Signals(), Reaper()
    context = RunContext(
        Mode.TORCHRUN, settings.load(given, environ), ["torchrun", *words], signals
    )
    with context, probe_folder.guarded_folder() as probe:
        return launch(arguments, probe, signals, lambda job: _watch(context, job, reaper))
    return Exit.FAILED
