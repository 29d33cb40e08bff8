"""Runs inside ranks and standbys, installed as `_ddpwatch_standby`. Standard library only."""

import os

from .import_recorder import ImportRecorder

VARIABLE = "DDPWATCH_HELPER"  # keeps a standby from counting as one of the job's processes
MARK = "standby:"


def start(folder: str) -> None:
    """Returns once this process is a rank."""
    if os.environ.get(VARIABLE, "").startswith(MARK):
        from .waiting import wait

        wait(folder)
    else:
        ImportRecorder(folder).install()
