"""`ddpwatch config`: each setting in force, and where it came from."""

import json
import os
from argparse import Namespace

from ddpwatch import masking, text
from ddpwatch.model import Exit
from ddpwatch.settings import Settings, display, files
from ddpwatch.settings.options import BY_KEY

MAX_COLUMN = 40  # a longer value pushes its own source aside, and no other
_WHEN_UNSET = {"hang_timeout": "(depends on the verdict)", "rescue_every": "(10m)"}


def _files_read(settings: Settings) -> str:
    if settings.files:
        return f"read {', '.join(map(str, settings.files))}"
    if os.environ.get(files.VARIABLE, "").strip():
        return f"no file is read, since {files.VARIABLE} is off"
    folders = " or ".join(map(str, files.usual_folders(os.environ)))
    return f"no {files.NAME} is in this folder, in one above it, or in {folders}"


def main(arguments: Namespace, settings: Settings) -> int:
    masking.keep_secret(settings.secrets)
    values = {key: display.masked(option, settings) for key, option in BY_KEY.items()}
    sources = {key: text.unicode(settings.sources.get(key, "default")) for key in values}
    if arguments.json:
        print(json.dumps({key: {"value": values[key], "source": sources[key]} for key in values}))
        return Exit.SUCCESS
    shown = {key: text.printable(display.as_text(value)) for key, value in values.items()}
    shown |= {key: meaning for key, meaning in _WHEN_UNSET.items() if values[key] is None}
    keys_width = max(map(len, shown))
    width = min(MAX_COLUMN, max(map(len, shown.values())))
    for key, value in shown.items():
        print(f"{key:{keys_width}}  {value:{width}}  {text.printable(sources[key])}")
    print(f"\n{text.printable(_files_read(settings))}")
    if os.environ.get("PET_MAX_RESTARTS") and sources["max_restarts"] != "--max-restarts":
        print("under `torchrun`, PET_MAX_RESTARTS is set and wins over max_restarts")
    return Exit.SUCCESS
