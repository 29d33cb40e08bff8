"""Measures the CPU that ddpwatch adds to torchrun, and the time that it adds to a step.

With torch 2.16 or later, it does so on the NCCL stand-in too.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.peers import launchers
from benchmarks.peers.trial import ROOT, Stage, Trial
from ddpwatch.probe.system.libc import THREAD_NAME
from tests.support import nccl
from tests.support.nvml import uuid_of

WORKLOAD = Path(__file__).with_name("workload.py")
SETTLE_S, WINDOW_S = 8.0, 10.0


def _trial(stage: Stage, launcher: launchers.Launcher, group: str, **plan: object) -> Trial:
    variables = {}
    if group == nccl.BACKEND:
        variables = {"PYTHONPATH": f"{ROOT}:{nccl.folder()}", "STAND_IN_RESTS": "1"}
        variables["STAND_IN_GPU"] = uuid_of(0).removeprefix("GPU-")
    options = {"script": WORKLOAD, "static": True, "variables": variables, "group": group}
    return Trial(stage, launcher, [], **options, **plan)


def cpu_percent(trial: Trial, windows: int) -> list[float]:
    with trial:
        trial.first_step()
        time.sleep(SETTLE_S)
        shares, before = [], trial.overhead(THREAD_NAME)
        for _ in range(windows):
            time.sleep(WINDOW_S)
            now = trial.overhead(THREAD_NAME)
            shares.append(100 * (now[1] - before[1]) / (now[0] - before[0]))
            before = now
        return shares


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--windows", type=int, default=3, help="of 10 s, for each CPU figure")
    windows = parser.parse_args().windows
    groups = ["gloo", *[nccl.BACKEND] * nccl.AVAILABLE]
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        stage = Stage(Path(folder), "")
        print("| CPU beside training (% of a core) | torchrun | ddpwatch | Added |")
        print("| --- | --- | --- | --- |")
        cases = [(group, 2, 0.1) for group in groups] + [("gloo", 2, 2.0), ("gloo", 8, 0.1)]
        for group, ranks, step_s in cases:
            base, ours = (
                cpu_percent(
                    _trial(stage, each, group, ranks=ranks, layers=2, step_s=step_s), windows
                )
                for each in (launchers.TORCHRUN, launchers.DDPWATCH)
            )
            cells = [f"{median(s):.2f} ({min(s):.2f} to {max(s):.2f})" for s in (base, ours)]
            added = median(ours) - median(base)
            title = f"{group}, {ranks} ranks, steps of {step_s:g} s"
            print(f"| {title} | {' | '.join(cells)} | {added:.2f} |", flush=True)
        print("\n| In the training thread | Each step (µs) | One check (µs) |\n| --- | --- | --- |")
        for group in groups:
            for layers in (30, 300):
                with _trial(stage, launchers.DDPWATCH, group, layers=layers, step_s=None) as trial:
                    found = trial.reach("hooks")
                cells = [f"{found['step_us']:.1f}", f"{found['check_us']:.0f}"]
                print(f"| {group}, {2 * layers} tensors | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
