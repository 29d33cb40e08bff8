"""The training script that these tests add their faults to."""

import textwrap
from pathlib import Path

LIMIT_S = 90
IMPATIENT = ("--hang-timeout", "8")

# NCCL refuses two ranks on one GPU, and so do the trainers, unless they take them for two nodes.
AS_TWO_NODES = """
import os
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=os.environ["RANK"])
os.environ["NCCL_HOSTID"] = "host-" + os.environ["RANK"]
"""
_START = """\
import os, signal, time
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if torch.cuda.device_count() < WORLD:
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    os.environ["NCCL_HOSTID"] = f"host-{RANK}"
device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
torch.cuda.set_device(device)
model = layer = torch.nn.Linear(8, 1).to(device)
if WORLD > 1:
    dist.init_process_group("nccl")
    model = DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step(batch):
    optimizer.zero_grad()
    loss = model(batch).pow(2).mean()
    loss.backward()
    optimizer.step()
    return loss

def train(steps):
    for _ in range(steps):
        step(torch.randn(4, 8, device=device)).item()

def train_for(seconds):
    end, over = time.monotonic() + seconds, torch.zeros(1, device=device)
    while not over.item():
        train(1)
        dist.all_reduce(over.fill_(float(time.monotonic() > end)))

def never_ending_kernel(gradient):
    torch.cuda._sleep(10**13)

# Long enough for the watchdog to have seen the job in good health.
for _ in range(5):
    train(1)
    time.sleep(0.2)
"""
_END = """
torch.cuda.synchronize()
if WORLD > 1:
    dist.destroy_process_group()
os.write(1, f"rank {RANK} finished\\n".encode())
"""


def job(body):
    """Five good steps, on NCCL if there are several ranks, then `body`."""
    return _START + textwrap.dedent(body) + _END


def ended(run, code):
    """The last verdict of a run that must exit with `code` and leave nothing behind."""
    run.finish(code, LIMIT_S)
    assert not run.processes(), run.processes()
    return run.verdict


def place(verdict, rank):
    """The phase that the verdict gives for `rank`, and the source line that it points at."""
    (where,) = (where for where in verdict["where"] if where["rank"] == rank)
    return where["phase"], Path(where["file"]).read_text().splitlines()[where["line"] - 1].strip()
