"""`ddpwatch install-probe DIR`: a trainer with PYTHONPATH=DIR then reports into DIR."""

import os
from argparse import Namespace
from pathlib import Path

from ddpwatch import text
from ddpwatch.model import Exit, UsageError
from ddpwatch.observe.heartbeats import PACKAGE
from ddpwatch.settings import Settings
from ddpwatch.sidecar import probe_dir


def folder_of(arguments: Namespace) -> Path:
    return Path(os.path.abspath(os.path.expanduser(arguments.operand)))


def main(arguments: Namespace, _settings: Settings) -> int:
    folder = folder_of(arguments)
    if os.pathsep in str(folder):
        raise UsageError(
            f"{str(folder)!r} can't be put on PYTHONPATH; choose a path without a colon"
        )
    try:
        hook = folder / "sitecustomize.py"
        if hook.is_file() and PACKAGE.encode() not in hook.read_bytes():
            raise UsageError(
                f"{str(hook)!r} is someone else's; choose another folder. The probe runs any"
                " sitecustomize that comes later on PYTHONPATH"
            )
        probe_dir.install(folder)
    except OSError as error:
        reason = error.strerror or text.shorten(str(error), 200)  # shutil's lists each file
        raise UsageError(
            f"can't write to {str(folder)!r} ({reason}); name a folder on a writable volume"
        ) from None
    print(text.printable(f"the probe is installed; start the trainer with PYTHONPATH={folder}"))
    return Exit.SUCCESS
