"""`ddpwatch sidecar DIR`: watches the trainer that reports into DIR."""

import os
from argparse import Namespace
from dataclasses import replace

from ddpwatch.commands.install_probe import folder_of
from ddpwatch.model import Exit, UsageError
from ddpwatch.settings import Settings
from ddpwatch.sidecar.job import OwnSignals
from ddpwatch.sidecar.probe_dir import ProbeDir
from ddpwatch.sidecar.run import Sidecar
from ddpwatch.sidecar.trainer import Trainer
from ddpwatch.watchdog.context import Mode, RunContext


def main(arguments: Namespace, settings: Settings) -> int:
    signals = OwnSignals()
    folder = folder_of(arguments)
    if settings.warm_restart:
        raise UsageError("--warm-restart needs `ddpwatch torchrun`: a sidecar starts no ranks")
    if settings.restart_args:
        raise UsageError("--restart-args needs `torchrun` or `run`: a sidecar starts no ranks")
    probe_dir = ProbeDir(folder)
    default = Settings().dir
    if settings.dir == default and not os.access(default if default.exists() else ".", os.W_OK):
        settings = replace(settings, dir=folder / default)  # a read-only root file system
    with RunContext(Mode.SIDECAR, settings, ["sidecar", str(folder)], signals) as context:
        return Sidecar(context, Trainer(probe_dir, folder), probe_dir).run()
    return Exit.FAILED
