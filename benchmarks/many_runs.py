"""How long `runs`, `explain` and `status` take in a --dir of many runs.

Usage: python benchmarks/many_runs.py [RUNS]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "tests/promises/run-9e12ffd"
COMMANDS = ("runs", "runs --json", "explain", "explain job-0", "status job-0")


def fill(parent: Path, count: int) -> None:
    """Each has 8 ranks, 3 attempts and 2 verdicts. The oldest, job-0, is the last to be found."""
    status = json.loads((RECORDED / "status.json").read_text())
    status["ranks"] = [{**status["ranks"][0], "rank": rank} for rank in range(8)]
    for number in range(count):
        run_id = f"{datetime(2026, 1, 1) + timedelta(minutes=number):%Y%m%d-%H%M%S}-ab12"
        job = {"name": f"job-{number}", "command": ["torchrun", "train.py", f"--seed={number}"]}
        folder = parent / run_id
        folder.mkdir()
        (folder / "status.json").write_text(json.dumps(status | {"run_id": run_id, "job": job}))
        (folder / "events.jsonl").touch()


def cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as parent:
        fill(Path(parent), count)
        for words in COMMANDS:
            command = [sys.executable, "-m", "ddpwatch", *words.split(), "--dir", parent]
            before_s, began = cpu_s(), time.monotonic()
            shown = subprocess.run(command, capture_output=True, check=True).stdout
            times = f"{cpu_s() - before_s:.2f} s of CPU, {time.monotonic() - began:.2f} s in all"
            print(f"{words:14} {times}, {len(shown)} bytes")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
