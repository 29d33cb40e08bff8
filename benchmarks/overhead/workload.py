"""DDP whose steps leave the CPU idle, as a GPU's do; or the time that hooks add to a step."""

import itertools
import json
import os
import sys
import time
from statistics import median

import torch
import torch.distributed as dist

plan = json.loads(sys.argv[1])
if plan["group"] == "stand_in":
    import nccl_stand_in  # noqa: F401

dist.init_process_group(plan["group"])
rank = dist.get_rank()
torch.manual_seed(0)  # The stand-in is too late with DDP's first broadcast to make ranks equal.
layers = [torch.nn.Linear(64, 64) for _ in range(plan["layers"])]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))


def mark(name, **fields):
    os.write(1, f"\n{json.dumps({'mark': name, 'rank': rank, **fields})}\n".encode())


class NoUpdate(torch.optim.Optimizer):
    def step(self):
        """Nothing, so that only torch's wrapper and the hooks take time."""


class OneCollectiveInEachStep:
    """Empty steps make no collective, and so would pass for those of ranks that drift apart."""

    def __init__(self, group):
        self._group, self._extra = group, itertools.count(1)

    def _get_sequence_number_for_group(self):
        return self._group._get_sequence_number_for_group() + next(self._extra)


def hook_microseconds():
    """The same steps with the global hooks and without, in turns. The checks of the weights are
    in the mean of the whole; a turn is shorter than a time slice, so medians would miss them."""
    optimizer, module = NoUpdate(model.parameters(), {}), sys.modules["torch.optim.optimizer"]
    tables = (module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks)
    hooks, spent, steps = [dict(table) for table in tables], {False: 0.0, True: 0.0}, 0
    optimizer.step()
    model.process_group = OneCollectiveInEachStep(model.process_group)
    for _ in range(1500):
        steps += 100
        for hooked in spent:
            for table, all_hooks in zip(tables, hooks, strict=True):
                table.clear()
                table.update(all_hooks if hooked else {})
            began = time.thread_time()
            for _ in range(100):
                optimizer.step()
            spent[hooked] += time.thread_time() - began
    model.process_group = dist.group.WORLD
    weights = sys.modules["_ddpwatch_probe"]._probe.weights
    assert weights.is_on and not weights.replicas_differ()
    return (spent[True] - spent[False]) / steps * 1e6


def check_microseconds():
    """One check of the weights, with cold caches."""
    optimizer, spent = NoUpdate(model.parameters(), {}), []
    optimizer.step()
    tracker = sys.modules["_ddpwatch_probe"]._probe.weights._trackers[id(optimizer)]
    for _ in range(20):
        time.sleep(0.05)
        began = time.thread_time()
        tracker.check(optimizer)
        spent.append(time.thread_time() - began)
    return median(spent) * 1e6


model(torch.ones(8, 64)).sum().backward()
if plan["step_s"] is None:
    mark("hooks", step_us=hook_microseconds(), check_us=check_microseconds())
    time.sleep(600)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for step in range(1 << 30):
    optimizer.zero_grad()
    model(torch.full((8, 64), 1.0 + rank)).square().mean().backward()
    optimizer.step()
    if step == 0:
        mark("first step", pid=os.getpid(), at=time.time())
    time.sleep(plan["step_s"])
