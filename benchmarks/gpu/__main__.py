"""Trains a transformer on one GPU with and without ddpwatch, and prints the time of a step."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOAD = Path(__file__).with_name("workload.py")
WATCHED = [sys.executable, "-m", "ddpwatch", "run", "--"]

parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
parser.add_argument("--seconds", type=float, default=15, help="of each run without snapshots")
seconds = parser.parse_args().seconds
RUNS = (
    ("without ddpwatch", [], "plain", seconds),
    ("watched, with weight checks", WATCHED, "plain", seconds),
    ("with snapshots too", WATCHED, "resumable", 4 * seconds),
    ("without ddpwatch, again", [], "plain", seconds),
)

print("| Run | Mean step (ms) | Relative to the first | Longest steps (ms) |")
print("| --- | --- | --- | --- |")
first_s = None
for title, launcher, loop, duration_s in RUNS:
    command = [*launcher, sys.executable, WORKLOAD, loop, str(duration_s)]
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = json.loads(done.stdout.splitlines()[-1])
    mean_s, longest = found["mean_s"], ", ".join(f"{s * 1e3:.0f}" for s in found["longest_s"])
    first_s = first_s or mean_s
    print(f"| {title} | {mean_s * 1e3:.2f} | {mean_s / first_s:.3f}× | {longest} |", flush=True)
