"""`ddpwatch top [RUN]`: how a live run is doing, until it ends or the user leaves."""

import contextlib
import os
import select
import signal
import sys
import termios
import tty
from argparse import Namespace
from collections.abc import Iterator

from rich.console import Console

from ddpwatch.commands import status as once
from ddpwatch.model import Exit
from ddpwatch.report import run_finder
from ddpwatch.report.status import screen
from ddpwatch.settings import Settings

REFRESH_S = 0.5
_LEAVING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Keys arrive at once and unechoed. Yields what to read them from, if there is a terminal."""
    try:
        before = termios.tcgetattr(0)
    except termios.error:
        yield []
        return
    tty.setcbreak(0)
    try:
        yield [0]
    finally:
        with contextlib.suppress(termios.error):  # it may have hung up
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _follow(follower: run_finder.Follower, console: Console, signals: list[int]) -> None:
    """Draws the screen until the run ends, a signal comes, or the user presses q."""
    with _keyboard() as keys, console.screen() as page:
        while follower.live and follower.status and not signals:
            status = follower.status
            silent = follower.silent
            height = console.height
            page.update(screen.render(status, console, live=True, silent=silent, height=height))
            if select.select(keys, [], [], REFRESH_S)[0]:
                typed = os.read(0, 64)
                if not typed or b"q" in typed.lower():
                    return
            follower.poll()


def main(arguments: Namespace, settings: Settings) -> int:
    for variable in ("COLUMNS", "LINES"):  # which would hide a resize
        os.environ.pop(variable, None)
    console = once.terminal()
    if arguments.operand:
        run = once.named_run(arguments.operand, settings)
    else:
        run = run_finder.live_run(settings.dir, or_named=True)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        return once.report(run, in_json=False)
    follower = run_finder.Follower(run)
    status = follower.first()
    signals: list[int] = []
    for number in _LEAVING:
        signal.signal(number, lambda caught, _: signals.append(caught))
    with contextlib.suppress(OSError):  # the terminal has gone
        _follow(follower, console, signals)
        while signals and set(signals) == {signal.SIGTSTP}:
            signals.clear()
            os.kill(os.getpid(), signal.SIGSTOP)
            follower = run_finder.Follower(follower.run)
            _follow(follower, console, signals)
        if not follower.live:
            once.show(follower, follower.status or status, console)
    return 128 + signals[0] if signals else Exit.SUCCESS
