"""`ddpwatch status [--json]`: how the live run is doing, once."""

import io
import sys
from argparse import Namespace

from rich.console import Console

from ddpwatch.model import Exit
from ddpwatch.report import run_finder
from ddpwatch.report.status import screen
from ddpwatch.report.status.schema import RunStatus, as_json
from ddpwatch.settings import Settings

PIPE_WIDTH = 200


def terminal() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # its encoding may be ASCII
    width = None if sys.stdout.isatty() else PIPE_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(follower: run_finder.Follower, status: RunStatus, console: Console) -> None:
    console.print(screen.render(status, console, live=follower.live, silent=follower.silent))


def main(arguments: Namespace, settings: Settings) -> int:
    follower = run_finder.Follower(run_finder.live_run(settings.dir, or_named=True))
    status = follower.first()
    if arguments.json:
        sys.stdout.write(as_json(status, live=follower.live, stale=follower.silent))
    else:
        show(follower, status, terminal())
    return Exit.FAILED if follower.silent else Exit.SUCCESS
