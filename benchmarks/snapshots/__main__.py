"""Measures what snapshots cost at several sizes, and prints a table."""

import argparse
import json
import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path

SIZES = ((1, 300, 10), (100, 300, 6), (1024, 300, 3), (100, 5_000, 3), (100, 50_000, 1))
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
device = parser.parse_args().device


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


row(*HEADINGS)
row(*["---"] * len(HEADINGS))
for megabytes, tensors, snapshots in SIZES:
    workload = [Path(__file__).with_name("workload.py"), megabytes, tensors, snapshots, device]
    command = [sys.executable, "-m", "ddpwatch", "run", "--", sys.executable, *map(str, workload)]
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        variables = {**environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = json.loads(done.stdout)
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
