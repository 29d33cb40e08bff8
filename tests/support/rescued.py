"""Scripts for the tests of recovery, and what is asked of their runs."""

import re
import textwrap
from collections import Counter
from pathlib import Path

FAULTS = Path(__file__).with_name("in_rank.py")
START = """
import os, random, signal, sys, time
import ddpwatch, faults, numpy, torch, torch.distributed as dist
from ddpwatch import resumable
from torch import nn
from torch.utils.data import DataLoader

SEVERAL, device = "RANK" in os.environ, os.environ.get("DEVICE", "cpu")
if SEVERAL:
    dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1))
net.to(device)
model = nn.parallel.DistributedDataParallel(net) if SEVERAL else net
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
rows = torch.randn(160, 8)
torch.manual_seed(1 + faults.RANK), random.seed(faults.RANK), numpy.random.seed(faults.RANK)

def train(x, step):
    faults.point(step)
    optimizer.zero_grad()
    x = x.to(device)
    (model(x) - x[:, :1].sin()).pow(2).mean().backward()
    optimizer.step()
"""
END = """
faults.result(net)
if SEVERAL:
    dist.barrier()
    dist.destroy_process_group()
"""


def script(body):
    return START + textwrap.dedent(body) + END


EPOCHS = script("""
    loader = DataLoader(rows, batch_size=4, shuffle=True)
    for epoch in resumable(range(8), model=model, optimizer=optimizer):
        for index, x in resumable(enumerate(loader)):
            train(x, epoch * len(loader) + index)
""")
COUNTED = script("""
    for step in range(ddpwatch.resume(0, model=model, optimizer=optimizer), 300):
        train(torch.randn(4, 8), step)
""")
UNCHANGED = script("""
    for step in range(300):
        train(torch.randn(4, 8), step)
""")


def start(launch, source, *flags, faults="", env=None, **options):
    launch.script(FAULTS, "faults.py")
    return launch.job(source, *flags, env={"FAULTS": faults, **(env or {})}, **options)


def results(*runs):
    return sorted({line for run in runs for line in re.findall(r"rank \d+ result .*", run.stdout)})


def undisturbed(launch, source, **options):
    """The results of the script without ddpwatch."""
    found = results(start(launch.within("calm"), source, watched=False, **options).finish(0))
    assert found
    return found


def first_step(run):
    return int(re.search(r"rank 0 step (\d+)", run.stdout)[1])


def steps_done_again(*runs):
    said = "".join(run.stdout for run in runs)
    return sum(n - 1 for n in Counter(re.findall(r"rank 0 step (\d+)", said)).values())


def steps(run, name):
    return [event["step"] for event in run.events(name)]


def own_events(run, *names):
    """`Run.events` has those of every run in the folder."""
    run_id = re.search(r'"run_id":"([^"]+)"', run.stderr)[1]
    return [e for e in run.events() if e["run_id"] == run_id and e["event"] in names]


def assert_quiet(run):
    names = ("watchdog_error", "probe_error", "rescue_failed", "resume_inexact")
    assert own_events(run, *names, "restart_from_scratch") == []


def assert_exact(launch, source, faults, *flags, **options):
    """Each fault is followed by a restart that loads a snapshot, and nothing is left behind."""
    count = len(faults.split())
    run = start(launch, source, f"--max-restarts={count}", *flags, faults=faults, **options)
    assert results(run.finish(0)) == undisturbed(launch, source, **options)
    assert_quiet(run)
    assert len(run.events("rescue_loaded")) >= count and all(steps(run, "rescue_loaded"))
    assert not list(launch.folder.rglob("*.rank0.json")) and not list(launch.folder.rglob("*.pt"))
    return run
