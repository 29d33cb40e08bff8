"""`ddpwatch sidecar DIR`: watches the trainer that reports into DIR."""

import os
from dataclasses import replace

from ddpwatch.commands.install_probe import folder_of
from ddpwatch.commands.wiring import wired
from ddpwatch.jobs.sidecar import OwnSignals, SidecarJob, TrainerReaper
from ddpwatch.model import Exit, UsageError
from ddpwatch.observe.trainer import Trainer
from ddpwatch.observe.volume import Volume
from ddpwatch.settings import Settings
from ddpwatch.watchdog.sidecar import Sidecar


def main(arguments: list[str], settings: Settings) -> int:
    signals = OwnSignals()
    folder = folder_of("sidecar", arguments)
    if settings.warm_restart:
        raise UsageError("--warm-restart needs `ddpwatch torchrun`: a sidecar starts no ranks")
    volume = Volume(folder)
    default = Settings().dir
    if settings.dir == default and not os.access(default if default.exists() else ".", os.W_OK):
        settings = replace(settings, dir=folder / default)  # a read-only root file system
    trainer = Trainer(volume, folder)
    job, reaper = SidecarJob(trainer), TrainerReaper(trainer)
    with wired(settings, ["sidecar", str(folder)], signals) as parts:
        return Sidecar(parts(job, reaper, volume), job, trainer, volume).run()
    return Exit.FAILED
