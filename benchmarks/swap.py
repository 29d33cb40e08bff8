"""Times a spare's takeover beside a plain restart: `python -m benchmarks.swap`.

Three agents run on loopback, of which two train. Rank 1 raises an error: an ordinary one, after
which the same nodes restart, or one that only broken hardware gives, which excludes its node.
"""

import argparse
import tempfile
from datetime import datetime
from pathlib import Path
from statistics import median

from tests.support import spares
from tests.support.launcher import Launcher
from tests.support.nodes import Loopback

ERRORS = {
    "plain restart": "a passing failure",
    "swap": "CUDA error: uncorrectable ECC error encountered",
}
TARGET = 1.5


def verdict_to_step_s(error: str) -> float:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        launcher = Launcher(Path(folder), cold=True)
        try:
            cluster = Loopback(launcher)
            runs = spares.start_with_spare(cluster, "--max-restarts=1")
            (runs[1].folder / "broken").write_text(error)
            spares.go(cluster)
            for run in runs:
                run.finish(0)
            assert bool(runs[2].events("job_started")) == (error == ERRORS["swap"])
            verdict = datetime.fromisoformat(runs[0].events("rank_crashed")[0]["timestamp"])
            stepped = float(runs[0].await_output(r"attempt 1 has stepped at (\S+)")[1])
            return stepped - verdict.timestamp()
        finally:
            for run in launcher.runs:
                run.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.swap", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [
        {name: verdict_to_step_s(error) for name, error in ERRORS.items()}
        for _ in range(parser.parse_args().rounds)
    ]
    times = {name: [each[name] for each in rounds] for name in ERRORS}
    for name, seconds in times.items():
        print(f"{name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    ratio = median(times["swap"]) / median(times["plain restart"])
    print(f"a swap takes {ratio:.2f} times as long; the target is {TARGET}")


main()
