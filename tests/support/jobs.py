"""The training script that scenarios add their faults to, and what they ask of its verdicts."""

import textwrap
from pathlib import Path

from ddpwatch.diagnose.diagnosis import diagnose
from ddpwatch.report.incidents import incident_file

IMPATIENT = ("--hang-timeout", "4")

_START = """\
import os, signal, subprocess, sys, threading, time
from datetime import timedelta
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
RANK, WORLD = dist.get_rank(), dist.get_world_size()
layer = torch.nn.Linear(8, 1)
model = DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).pow(2).mean().backward()
        optimizer.step()

def say(words):
    os.write(1, f"rank {RANK} {words}\\n".encode())

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))

train(5)
say("trained")
"""
_END = """
say("finished")
dist.destroy_process_group()
time.sleep(0.1)  # gloo aborts a Python that exits before its threads have dropped their last work
"""


def job(body):
    """Five good DDP steps on gloo, then `body`."""
    return _START + textwrap.dedent(body) + _END


def ended(run, code):
    """The last verdict of a run that must exit with `code`, leave nothing, and replay alike."""
    run.finish(code)
    assert not run.processes()
    assert not run.events("watchdog_error") + run.events("probe_error")
    incident = incident_file.load(run.incident_paths()[-1])
    assert diagnose(incident.snapshot) == incident.verdict
    for rank in incident.ranks:
        assert not rank.alive or any(thread.frames for thread in rank.threads)
    return run.verdict


def agreed(runs, code):
    """The one verdict of a job on several nodes, whose first is the leader."""
    verdict = ended(runs[0], code)
    for run in runs[1:]:
        run.finish(code)
        assert not run.processes()
        assert not run.events("watchdog_error") + run.events("probe_error")
        assert run.verdict == verdict
        assert run.incidents()[-1]["leader"]
    return verdict


def blame(verdict):
    return verdict["tier"], verdict["cause"], verdict["culprits"]


def marked(verdict):
    """Whether the verdict points at a line that ends in `# here`."""
    return any(_line_at(where).endswith("# here") for where in verdict["where"])


def _line_at(where):
    """A warm job's script has a relative path, so its line is taken from the verdict."""
    path = Path(where["file"])
    return path.read_text().splitlines()[where["line"] - 1] if path.is_absolute() else where["code"]


def unharmed(run, ranks=2, pause_s=1.0):
    """A run that finished, though its ranks were watched and their pause was seen."""
    run.finish(0)
    assert run.stdout.count("finished") == ranks
    assert [i["verdict"]["summary"] for i in run.incidents() if i["action"] != "report"] == []
    assert not run.events("hang_detected") + run.events("probe_missing")
    assert not run.events("watchdog_error") + run.events("probe_error")
    (last,) = run.events("job_finished")
    assert last["watched_ranks"] >= ranks
    assert last["longest_stall_s"] >= pause_s or run.events("job_paused")
