"""Measures what snapshots cost at several sizes, and prints a table."""

import argparse
import json
import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path

SIZES = ((1, 300, 10), (100, 300, 6), (1024, 300, 3), (100, 5_000, 3), (100, 50_000, 1))
TRAINER_S = 60
HEADINGS = (
    "State",
    "Tensors",
    "Stall (ms)",
    "Beside a plain copy",
    "`dcp.async_save` (ms)",
    "Period (s)",
    "Share of the time",
    "Memory added (MB)",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks.snapshots", description=__doc__)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true", help="no trainers, and no 50,000 tensors")
arguments = parser.parse_args()


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def run(script: str, *words: object, options: tuple[str, ...] | None = ()) -> dict:
    """With `options` None, it runs without ddpwatch."""
    command = [sys.executable, Path(__file__).with_name(script), *map(str, words)]
    if options is not None:
        command = [sys.executable, "-m", "ddpwatch", *options, "run", "--", *command]
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        variables = {**environ, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


if not arguments.quick:
    costs = "Longest stall (ms)", "Share of the time", "Added to each other step (µs)"
    row("Library, with 38 MB of state", "Step (ms)", "Snapshots", *costs)
    row(*["---"] * 6)
    for library in ("Trainer", "Lightning"):
        plain = run("trainers.py", library, TRAINER_S / 4, options=None)
        found = run("trainers.py", library, TRAINER_S, options=("--rescue=kept",))
        row(
            library,
            f"{found['step_s'] * 1e3:.0f}",
            found["stalls"],
            f"{found['stall_s'] * 1e3:.0f}",
            f"{found['share']:.2%}",
            f"{(found['usual_s'] - plain['usual_s']) * 1e6:.0f}",
        )
    print()
row(*HEADINGS)
row(*["---"] * len(HEADINGS))
for megabytes, tensors, snapshots in SIZES[: -1 if arguments.quick else None]:
    found = run("workload.py", megabytes, tensors, snapshots, arguments.device)
    row(
        f"{megabytes} MB",
        f"{tensors:,}",
        f"{found['stall_s'] * 1e3:.1f}",
        f"{found['stall_s'] / found['copy_s']:.2f}×",
        f"{found['dcp_s'] * 1e3:.0f}" if found["dcp_s"] else "not run",
        f"{found['period_s']:.1f}",
        f"{found['share']:.2%}",
        f"{found['added_mb']:.0f}",
    )
