"""`ddpwatch run -- COMMAND`: watches any launcher, or a plain script."""

from argparse import Namespace

from ddpwatch.jobs import command, probe_folder
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.jobs.standby import pool
from ddpwatch.model import Exit, UsageError
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.settings import Settings
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.run import Watchdog


def main(arguments: Namespace, settings: Settings) -> int:
    if not (words := arguments.rest):
        raise UsageError("run needs a command: ddpwatch run -- python train.py")
    command.check(words)
    signals = Signals()
    reaper = Reaper()
    with (
        RunContext(Mode.COMMAND, settings, words, signals) as context,
        probe_folder.guarded_folder() as probe,
    ):
        job = command.CommandJob(
            words, settings.max_restarts, probe, signals, settings.restart_args
        )
        if settings.warm_restart:
            context.emit(pool.unavailable("only `ddpwatch torchrun` starts the ranks itself"))
        return Watchdog(context, Target(job, reaper, Heartbeats(probe))).run()
    return Exit.FAILED
