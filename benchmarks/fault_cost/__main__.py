"""Measures the whole cost of a fault beside torchrun and ft_launcher, and prints tables."""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.peers import launchers
from benchmarks.peers.trial import MB, ROOT, Stage, Trial

HERE = Path(__file__).parent
STEP_S, CHECKPOINT_AT, FAULT_AT = 0.1, 10, 30
TIMEOUT_S, HEARTBEAT_TIMEOUT_S = 60, 30
INTERVALS_S = (600, 60)


def _trial(stage: Stage, launcher: launchers.Launcher, **plan: object) -> Trial:
    usual = {"step_s": STEP_S, "timeout_s": TIMEOUT_S, "checkpoint_at": CHECKPOINT_AT}
    return Trial(stage, launcher, [], script=HERE / "workload.py", **usual, **plan)


def fault(
    stage: Stage, launcher: launchers.Launcher, kind: str, state_mb: int
) -> tuple[float, bool]:
    """Seconds without training, and whether the steps since the checkpoint had to be done again."""
    at = FAULT_AT * (5 if "--warm-restart" in launcher.command else 1)  # standbys must be ready
    with _trial(stage, launcher, fault=kind, fault_at=at, state_mb=state_mb) as trial:
        last = trial.reach(at - 1)
        while not (first := trial.reach(None))["attempt"]:
            pass
        assert first["mark"] in (CHECKPOINT_AT, at), first
        return first["at"] - last["at"] - STEP_S, first["mark"] == CHECKPOINT_AT


def periodic_save(stage: Stage, state_mb: int) -> tuple[float, float]:
    """The seconds of training that one save costs, and the MB that it adds to its rank."""
    launcher = replace(
        launchers.DDPWATCH, command=(*launchers.DDPWATCH.command, "--rescue-every=15")
    )
    with _trial(stage, launcher, fault="none", fault_at=-1, state_mb=state_mb) as trial:
        marks, done = [trial.reach(CHECKPOINT_AT + 5)], threading.Event()

        def private_mb() -> float:
            memory = trial.ranks[0].memory_info()
            return (memory.rss - memory.shared) / MB

        sizes = [private_mb()]

        def sample() -> None:
            while not done.wait(0.01):
                sizes.append(private_mb())

        sampler = threading.Thread(target=sample)
        sampler.start()
        marks += [trial.reach(None) for _ in range(200)]
        done.set(), sampler.join()
        trial.event("rescue_saved")
        gaps = [b["at"] - a["at"] for a, b in pairwise(marks)]
        return max(gaps) - median(gaps), max(sizes) - sizes[0]


def _fault_rows(
    stage: Stage, ft: launchers.Launcher, kind: str, state_mb: int, rounds: int
) -> None:
    peers, best = (launchers.TORCHRUN, ft), dict.fromkeys(INTERVALS_S, float("inf"))
    for launcher in (*peers, launchers.DDPWATCH, launchers.WARM):
        runs = [fault(stage, launcher, kind, state_mb) for _ in range(rounds)]
        idle_s, redoes = median(s for s, _ in runs), any(again for _, again in runs)
        cells = [f"{kind}, {state_mb} MB", launcher.name, f"{idle_s:.1f}"]
        for interval_s in INTERVALS_S:
            cost_s = idle_s + redoes * interval_s / 2
            if launcher in peers:
                best[interval_s] = min(best[interval_s], cost_s)
            ratio = "" if launcher in peers else f" ({cost_s / best[interval_s]:.3f}×)"
            cells.append(f"{cost_s:.1f}{ratio}")
        _row(*cells)


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fault_cost", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--ft-venv", type=Path, default=ROOT / ".venv" / "ft_launcher")
    arguments = parser.parse_args()
    ft = launchers.ft_launcher(arguments.ft_venv.absolute())
    timeout = f"--ft-rank-heartbeat-timeout={HEARTBEAT_TIMEOUT_S}"
    ft = replace(ft, command=(*ft.command, timeout, "--ft-workload-check-interval=1"))
    costs = [f"Whole cost with checkpoints every {seconds} s (s)" for seconds in INTERVALS_S]
    _row("Fault, and size of the state", "Launcher", "Without training (s)", *costs)
    _row(*["---"] * (3 + len(costs)))
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        stage = Stage(Path(folder), "")
        for kind, state_mb in (("deadlock", 1), ("kill", 1), ("kill", 1024)):
            _fault_rows(stage, ft, kind, state_mb, arguments.rounds)
        print("\n| Between faults | Cost |\n| --- | --- |")
        for state_mb in (1, 1024):
            lost_s, added_mb = periodic_save(stage, state_mb)
            cost = f"{lost_s:.2f} s of training, {added_mb:.0f} MB of private memory"
            _row(f"one save of {state_mb} MB", cost)
        command = [*launchers.DDPWATCH.command[:-1], f"--dir={folder}", "run", sys.executable]
        said = subprocess.check_output([*command, HERE / "hooks.py"], stderr=subprocess.DEVNULL)
        for blocks, spent in json.loads(said).items():
            _row(f"each step of {blocks} × (linear, batch norm)", f"{spent:.0f} µs")


main()
