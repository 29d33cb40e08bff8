"""`ddpwatch sidecar DIR`: watches the trainer that reports into DIR."""

import os
from dataclasses import replace

from ddpwatch.commands.install_probe import folder_of
from ddpwatch.commands.wiring import wired
from ddpwatch.model import Exit, UsageError
from ddpwatch.settings import Settings
from ddpwatch.sidecar.job import OwnSignals, SidecarJob, TrainerReaper
from ddpwatch.sidecar.probe_dir import ProbeDir
from ddpwatch.sidecar.run import Sidecar
from ddpwatch.sidecar.trainer import Trainer


def main(arguments: list[str], settings: Settings) -> int:
    signals = OwnSignals()
    folder = folder_of("sidecar", arguments)
    if settings.warm_restart:
        raise UsageError("--warm-restart needs `ddpwatch torchrun`: a sidecar starts no ranks")
    volume = ProbeDir(folder)
    default = Settings().dir
    if settings.dir == default and not os.access(default if default.exists() else ".", os.W_OK):
        settings = replace(settings, dir=folder / default)  # a read-only root file system
    trainer = Trainer(volume, folder)
    job, reaper = SidecarJob(trainer), TrainerReaper(trainer)
    with wired(settings, ["sidecar", str(folder)], signals) as parts:
        return Sidecar(parts(job, reaper, volume), job, trainer, volume).run()
    return Exit.FAILED
