"""A script with no checkpoint of its own, and its states when it is undisturbed."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

# FAULTS has one word for each attempt, such as `kill:0@25`: what befalls which rank at which step.
SCRIPT = """
import os, signal, sys, threading, time
import ddpwatch, torch, torch.distributed as dist

SEVERAL, STEPS = "RANK" in os.environ, int(os.environ.get("STEPS", 30))
SEVERAL and dist.init_process_group("gloo")
RANK = dist.get_rank() if SEVERAL else 0
faults = os.environ.get("FAULTS", "").split()[ddpwatch.attempt():][:1]
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 1))
model = torch.nn.parallel.DistributedDataParallel(net) if SEVERAL else net
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
start = 0
if not os.environ.get("UNCHANGED"):
    start = ddpwatch.resume(0, model=model, optimizer=optimizer, schedule=schedule)

def due(what):
    return f"{what}:{RANK}@{step}" in faults

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def main():
    global step
    for step in range(start, STEPS):
        if RANK == 0 and os.environ.get("RECORD"):
            state = {"model": net, "optimizer": optimizer, "schedule": schedule}
            torch.save({k: v.state_dict() for k, v in state.items()}, f"{step}.pt")
        due("deadlock") and dist.barrier()
        due("kill") and die()
        due("wait") and input()
        due("raise") and 1 / 0
        torch.manual_seed(1000 * step + RANK)
        optimizer.zero_grad()
        loss = (model(torch.randn(4, 8)) - 1).pow(2).mean()
        due("forward") and input()
        (loss * float("nan" if due("nan") else 1)).backward()
        optimizer.step()
        due("between") and die()
        due("unscheduled") and 1 / 0
        schedule.step()
        due("nan") and 1 / 0
        os.write(1, f"rank {RANK} step {step}\\n".encode())
        time.sleep(float(os.environ.get("STEP_S", 0.02)))
    os.write(1, f"weights {net[0].weight.double().sum().item()!r}\\n".encode())
    SEVERAL and dist.destroy_process_group()

# INSERT
main()
"""


@functools.cache
def undisturbed(ranks):
    """The state after each number of steps, and the weights after 30. Without ddpwatch."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    variables = {"RECORD": "1", "STEP_S": "0", "STEPS": "200", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        subprocess.run(
            [sys.executable, *launcher * (ranks > 1), "train.py"],
            cwd=folder,
            env={**os.environ, **variables, "GLOO_SOCKET_IFNAME": "lo"},
            check=True,
        )
        states = [torch.load(f"{folder}/{n}.pt", weights_only=True) for n in range(200)]
    return states, states[30]["model"]["0.weight"].double().sum().item()


def rescued(path, ranks, *, buffers=True):
    """The step of the rescue at `path`, which must be exactly the undisturbed run's."""
    rescue = torch.load(path, weights_only=True)
    assert rescue.pop("format") == 1
    step = rescue.pop("step")
    for name, state in rescue.items():
        expected = undisturbed(ranks)[0][step][name]
        if name == "model" and not buffers:  # each rank has running statistics of its own
            state, expected = (
                {k: v for k, v in s.items() if "running" not in k} for s in (state, expected)
            )
        assert plain(state) == plain(expected), f"{name} is not that of step {step}"
    assert rescue.keys() >= {"model", "optimizer"}
    return step


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if torch.is_tensor(value) else value
