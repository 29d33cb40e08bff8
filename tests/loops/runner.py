"""Runs a generated loop twice: undisturbed without ddpwatch, and with its faults under it."""

import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.launcher import Launcher

STEP_S = 0.012
MODULES = ("torch.distributed.optim", "torch.distributed.tensor.parallel")
# Kills the watchdog as it writes a rescue. Its guardian then ends the ranks.
KILL_IN_WRITE = """
import json, os
from ddpwatch.probe.snapshots.storage import parts
faults, write_all, visits = json.loads(os.environ["FAULTS"]), parts.write_all, [0]
def dying(descriptor, data):
    fired = sum(name.startswith("fired-") for name in os.listdir())
    if fired < len(faults) and faults[fired][2] == "write":
        visits[0] += 1
        if visits[0] >= faults[fired][3]:
            os.mkdir(f"fired-{fired}")
            write_all(descriptor, data[: len(data) // 2])
            os.kill(os.getpid(), 9)
    write_all(descriptor, data)
parts.write_all = dying
"""
WASTE = ("ranks_share_data", "epochs_repeat_order", "weights_unchanged")


@dataclass
class Outcome:
    problem: str | None = None
    refusal: str | None = None
    faults: int = 0
    loads: int = 0


def _results(*runs):
    return sorted({line for run in runs for line in re.findall(r"rank \d+ result .*", run.stdout)})


def _finished(folder, loop, options, **more):
    more |= {"watched": options is not None, "ranks": loop.ranks, "modules": MODULES}
    run = Launcher(folder).job(loop.source, *options or (), **more)
    try:
        run.process.wait(120)
    finally:
        run.close()
    return run


def _judge(loop, folder, without):
    calm = _finished(folder, loop, None)
    if calm.process.returncode or not _results(calm):
        return Outcome(f"it fails without ddpwatch:\n{calm.stderr[-2000:]}")
    variables = {"FAULTS": json.dumps(loop.faults), "STEP_S": STEP_S, "WITHOUT": without or ""}
    options = ["--max-restarts=3", "--rescue=kept", "--rescue-every=0.2"]
    runs = []
    while not runs or (runs[-1].process.returncode in (143, -9) and len(runs) <= len(loop.faults)):
        runs.append(_finished(folder, loop, options, env=variables, prelude=KILL_IN_WRITE))
    last = runs[-1]
    failures = [event["reason"] for event in last.events("rescue_failed")]
    outcome = Outcome(None, next(iter(failures), None))
    outcome.faults = len(list(folder.glob("fired-*")))
    outcome.loads = len(last.events("rescue_loaded"))
    names = ("watchdog_error", "probe_error", "resume_inexact", *WASTE)
    if last.process.returncode:
        outcome.problem = f"it exits with {last.process.returncode}:\n{last.stderr[-3000:]}"
    elif _results(*runs) != _results(calm):
        outcome.problem = f"wrong result: {_results(*runs)}, not {_results(calm)}"
    elif errors := [event["message"] for name in names for event in last.events(name)]:
        outcome.problem = errors[0]
    elif left := [path.name for path in (folder / "kept").iterdir()]:
        outcome.problem = f"it has finished, and left {left}"
    return outcome


def run(loop, without=None, keep=False):
    """`without` names a safeguard to turn off. With `keep`, a failure's folder is left."""
    folder = Path(tempfile.mkdtemp(prefix=f"loop-{loop.seed}-"))
    shutil.copy(Path(__file__).with_name("planted.py"), folder)
    try:
        outcome = _judge(loop, folder, without)
    except subprocess.TimeoutExpired:
        outcome = Outcome("it did not end")
    if keep and (outcome.problem or outcome.refusal):
        print(f"seed {loop.seed} is in {folder}")
    else:
        shutil.rmtree(folder, ignore_errors=True)
    return outcome
