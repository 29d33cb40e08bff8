"""The training script of every measurement: DDP on gloo, through the phases that argv[1] lists.

It prints a line of JSON at each point of interest. It is the same under every launcher, except that
under ft_launcher it sends the heartbeats without which that launcher watches nothing.
"""

import itertools
import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

WIDTH = 64
plan = json.loads(sys.argv[1])
attempt = int(os.path.exists("killed"))
monitor = None
if plan["heartbeats"]:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()

# torchrun reuses its store, and without a prefix many of its restarts connect to dead ranks.
store, rank, world = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt-{attempt}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 1)]
eager = DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(eager.parameters(), lr=1e-4)


def mark(name, **fields):
    line = json.dumps({"mark": name, "at": time.time(), "attempt": attempt, **fields})
    if rank == 0 or "pid" in fields:
        os.write(1, f"\n{line}\n".encode())


def train(model, batch, steps, passes=1, sleep_s=0.0):
    """The mean time of a step. A median would hide a cost that only some steps pay."""
    began = time.perf_counter()
    for _ in range(steps) if steps else itertools.count():
        optimizer.zero_grad()
        with eager.no_sync():
            for _ in range(passes - 1):
                model(batch).square().mean().backward()
        model(batch).square().mean().backward()
        optimizer.step()
        if monitor:
            monitor.send_heartbeat()
        if sleep_s:
            time.sleep(sleep_s)
    return (time.perf_counter() - began) / steps


train(eager, torch.ones(8, WIDTH), 1)
mark("first step", pid=os.getpid(), rank=rank)
for phase in plan["attempts"][attempt]:
    if phase.get("deadlock"):
        dist.barrier()
        mark("deadlock")
        dist.barrier() if rank else dist.all_reduce(torch.ones(1))
    model = eager
    if phase.get("compiled"):
        model = torch.compile(eager, backend=plan["backend"], dynamic=False)
    batch = torch.ones(phase.get("rows", 8), WIDTH)
    shape = {"passes": phase.get("passes", 1), "sleep_s": phase.get("sleep_s", 0.0)}
    train(model, batch, 3, min(2, shape["passes"]))
    mark(phase["name"], step_s=train(model, batch, phase["steps"], **shape))
mark("done")
train(eager, torch.ones(8, WIDTH), None, sleep_s=0.05)  # until the benchmark ends the job
