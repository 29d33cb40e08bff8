"""DDP on gloo with its own periodic checkpoint. It is the same under every launcher.

The fault comes when the file `fail` appears. Each step is printed with its time.
"""

import json
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import ddpwatch

plan = json.loads(sys.argv[1])
attempt = int(os.path.exists("faulted"))
monitor = None
if plan["heartbeats"]:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
# torchrun reuses its store, and without a prefix many of its restarts connect to dead ranks.
store, rank, world = next(dist.rendezvous("env://"))
store, timeout = dist.PrefixStore(f"attempt-{attempt}", store), timedelta(seconds=plan["timeout_s"])
dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)

torch.manual_seed(0)
layers = [torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 1)]
net = torch.nn.Sequential(*layers)
# It is not trained, so a step takes what the plan says. It does change, so it is always copied.
net.ballast = torch.nn.Parameter(torch.rand(plan["state_mb"] << 18), requires_grad=False)
model = torch.nn.parallel.DistributedDataParallel(net, init_sync=False)
optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
objects = {"model": net, "optimizer": optimizer, "schedule": schedule}

torch.manual_seed(1 + rank)
start = 0
if os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt", weights_only=True)
    start = saved["step"]
    for name, thing in objects.items():
        thing.load_state_dict(saved[name])
    del saved
start = ddpwatch.resume(start, **objects)
for step in range(start, 1 << 30):
    if step == plan["checkpoint_at"] and rank == 0 and not attempt:
        torch.save(
            {"step": step, **{k: v.state_dict() for k, v in objects.items()}}, "checkpoint.pt"
        )
    if rank == 1 and not attempt and os.path.exists("fail"):
        open("faulted", "w").close()
        dist.barrier() if plan["fault"] == "deadlock" else os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    schedule.step()
    net.ballast.data[0] += 1
    if monitor:
        monitor.send_heartbeat()
    time.sleep(plan["step_s"])
    if rank == 0:
        probe = getattr(sys.modules.get("_ddpwatch_probe"), "_probe", None)
        snapshot = probe and probe.recovery.describe()["step"]
        mark = {"mark": step, "at": time.time(), "attempt": attempt, "pid": os.getpid(), "rank": 0}
        line = json.dumps({**mark, "takes_snapshots": bool(probe), "snapshot": snapshot})
        os.write(1, f"\n{line}\n".encode())
