"""Measures the whole cost of a fault beside torchrun and ft_launcher, and prints tables."""

import argparse
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.peers import launchers
from benchmarks.peers.trial import ROOT, Stage, Trial

HERE = Path(__file__).parent
STEP_S, CHECKPOINT_AT, FAULT_AT = 0.1, 10, 30
TIMEOUT_S, HEARTBEAT_TIMEOUT_S = 60, 30
SNAPSHOTS = 5  # before the fault; by then their period has settled
INTERVALS_S = (600, 60)


def _trial(stage: Stage, launcher: launchers.Launcher, **plan: object) -> Trial:
    usual = {"step_s": STEP_S, "timeout_s": TIMEOUT_S, "checkpoint_at": CHECKPOINT_AT}
    return Trial(stage, launcher, [], script=HERE / "workload.py", **usual, **plan)


def fault(
    stage: Stage, launcher: launchers.Launcher, kind: str, state_mb: int
) -> tuple[float, float | None]:
    """Returns the seconds without training, and those between two snapshots if there are any."""
    with _trial(stage, launcher, fault=kind, state_mb=state_mb) as trial:
        last, snapshots = trial.reach(FAULT_AT), {}
        while last["takes_snapshots"] and len(snapshots) < SNAPSHOTS:
            if (last := trial.reach(None))["snapshot"]:
                snapshots.setdefault(last["snapshot"], last["at"])
        if "--warm-restart" in launcher.command:
            trial.event("standby_ready")
        (trial.folder / "fail").touch()
        while not (first := trial.reach(None))["attempt"]:
            last = first
        assert first["mark"] >= max(snapshots, default=CHECKPOINT_AT), first
        gaps = [later - earlier for earlier, later in pairwise(snapshots.values())]
        return first["at"] - last["at"] - STEP_S, gaps[-1] if gaps else None


def _fault_rows(
    stage: Stage, ft: launchers.Launcher, kind: str, state_mb: int, rounds: int
) -> None:
    peers, best = (launchers.TORCHRUN, ft), dict.fromkeys(INTERVALS_S, float("inf"))
    for launcher in (*peers, launchers.DDPWATCH, launchers.WARM):
        runs = [fault(stage, launcher, kind, state_mb) for _ in range(rounds)]
        idle_s = median(seconds for seconds, _ in runs)
        period_s = None if launcher in peers else median(seconds for _, seconds in runs)
        cells = [f"{kind}, {state_mb} MB", launcher.name, f"{idle_s:.1f}"]
        cells.append("" if period_s is None else f"{period_s:.1f}")
        for interval_s in INTERVALS_S:
            cost_s = idle_s + min(period_s or interval_s, interval_s) / 2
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
    _row(
        "Fault, and size of the state",
        "Launcher",
        "Without training (s)",
        "Between snapshots (s)",
        *costs,
    )
    _row(*["---"] * (4 + len(costs)))
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        stage = Stage(Path(folder), "")
        for kind, state_mb in (("deadlock", 1), ("kill", 1), ("kill", 1024)):
            _fault_rows(stage, ft, kind, state_mb, arguments.rounds)


main()
