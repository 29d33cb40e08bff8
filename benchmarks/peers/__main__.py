"""Measures ddpwatch beside torchrun and ft_launcher, and prints a Markdown table."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import launchers, table
from .measures import Bench
from .trial import ROOT, Failed, Stage, Trial


def _positive(kind):
    def number(text: str):
        if not 0 < kind(text) < 1e6:
            raise argparse.ArgumentTypeError(f"{text} is out of range; give a number above 0")
        return kind(text)

    return number


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    for flag, kind, default, meaning in (
        ("--rounds", int, 7, "runs of each launcher, if there is time"),
        ("--minutes", float, 14.0, "no round starts that would end later than this"),
        ("--window", float, 2.0, "seconds for which each kind of step is timed"),
        ("--short-run", float, 6.0, "seconds; memory is compared with a run ten times as long"),
    ):
        parser.add_argument(
            flag, type=_positive(kind), default=default, help=f"{meaning} ({default:g})"
        )
    parser.add_argument(
        "--backend",
        default="inductor" if shutil.which("g++") else "aot_eager",
        help="of torch.compile (inductor, or aot_eager where there is no g++)",
    )
    parser.add_argument(
        "--ft-venv",
        type=Path,
        default=ROOT / ".venv" / "ft_launcher",
        help="where ft_launcher is installed, on first use (.venv/ft_launcher)",
    )
    parser.add_argument("--json", type=Path, help="also write every reading to this file")
    return parser.parse_args()


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}),"
        f" Python {platform.python_version()}, torch {importlib.metadata.version('torch')}, gloo"
    )


def _measure(bench: Bench, arguments: argparse.Namespace) -> int:
    """Returns the number of rounds."""
    began = time.monotonic()

    def say(words: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {words}", file=sys.stderr)

    peers = [launchers.TORCHRUN, launchers.DDPWATCH]
    try:
        peers.append(launchers.ft_launcher(arguments.ft_venv.absolute()))
    except (OSError, subprocess.SubprocessError) as error:
        say(f"ft_launcher can't be installed, so its column stays empty: {error}")

    def run(title: str, trial, launcher: launchers.Launcher) -> None:
        say(f"{title} under {launcher.name}")
        try:
            trial(launcher)
        except Failed as failure:
            if launcher in (launchers.TORCHRUN, launchers.DDPWATCH):
                raise
            say(f"{failure}\nIt is left out from here on.")  # no target depends on it
            peers.remove(launcher)

    say("sizing the steps")
    bench.calibrate()
    with Trial(bench.stage, launchers.DDPWATCH, [[]], ranks=1) as trial:
        trial.first_step()  # leaves its bytecode behind
    say("a long run")
    bench.long_run(arguments.short_run)
    longest_s = 0.0
    for done in range(arguments.rounds):
        start = time.monotonic()
        if done and start + longest_s - began > arguments.minutes * 60:
            return done
        turn = done % len(peers)  # so that no launcher always follows the same other
        for launcher in peers[turn:] + peers[:turn]:
            run(f"round {done + 1}", bench.whole_life, launcher)
        say(f"round {done + 1} with --warm-restart")
        bench.warm_life()
        longest_s = max(longest_s, time.monotonic() - start)
    return arguments.rounds


def main() -> None:
    arguments, load = _arguments(), os.getloadavg()[0]
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        bench = Bench(Stage(Path(folder), arguments.backend), arguments.window)
        try:
            rounds = _measure(bench, arguments)
        except Failed as failure:
            sys.exit(str(failure))
    print(
        f"{_machine()}; compiled with {arguments.backend}; load {load:.1f} at the start."
        f" Medians and ranges over rounds: {rounds}.\n\n{table.render(bench.readings)}"
    )
    if arguments.json:
        arguments.json.write_text(json.dumps(bench.readings, indent=1))


if __name__ == "__main__":
    main()
