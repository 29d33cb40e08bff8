"""`ddpwatch status [RUN] [--json]`: how a run is doing, once."""

import io
import sys
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from ddpwatch.model import Exit, UsageError
from ddpwatch.report import run_finder, run_records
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


def report(run: Path, *, in_json: bool) -> int:
    follower = run_finder.Follower(run)
    status = follower.first()
    if in_json:
        sys.stdout.write(as_json(status, live=follower.live, stale=follower.silent))
    else:
        show(follower, status, terminal())
    return Exit.FAILED if follower.silent else Exit.SUCCESS


def named_run(word: str, settings: Settings) -> Path:
    is_folder = run_finder.is_run(Path(word))
    return Path(word) if is_folder else run_records.find(settings.dir, word).folder


def main(arguments: Namespace, settings: Settings) -> int:
    if word := arguments.operand:
        return report(named_run(word, settings), in_json=arguments.json)
    try:
        run = run_finder.live_run(settings.dir, or_named=True)
    except run_finder.OnlyEndedRuns:
        latest = run_records.find(settings.dir, "")
        report(latest.folder, in_json=arguments.json)
        sys.stdout.flush()
        # Scripts wait for a job with `while ddpwatch status`, so this must not succeed.
        raise UsageError(
            f"no live run in {str(settings.dir)!r}, so this is the latest ({latest.ending});"
            f" {run_records.suggest('runs', settings.dir)} lists all"
        ) from None
    return report(run, in_json=arguments.json)
