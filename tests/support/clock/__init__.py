"""A wall clock that a test can set, for the processes that it starts and no others."""

import shutil
import subprocess
from pathlib import Path

import pytest


class WallClock:
    def __init__(self, folder):
        if not shutil.which("gcc"):
            pytest.skip("needs gcc")
        library, self._file = folder / "shift.so", folder / "shift"
        source = Path(__file__).with_name("shift.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
        self.env = {"LD_PRELOAD": library, "CLOCK_SHIFT": self._file}

    def shift(self, seconds):
        self._file.with_suffix(".new").write_text(str(seconds))
        self._file.with_suffix(".new").replace(self._file)
