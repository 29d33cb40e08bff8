"""Times what rescue adds to each step, by calling its hooks directly. Run it under ddpwatch."""

import json
import sys
import time

import torch

import ddpwatch

CALLS = 2000


def microseconds(blocks: int) -> float:
    layers = [
        layer
        for _ in range(blocks)
        for layer in (torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
    ]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    ddpwatch.resume(0, model=model, optimizer=optimizer, schedule=schedule)
    rescuer, spent = sys.modules["_ddpwatch_probe"]._probe.rescuer, 0.0
    *_, before_step = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks.values()
    for _ in range(CALLS):
        schedule.last_epoch += 1
        began = time.thread_time()
        rescuer._before_forward(layers[0], ())
        before_step(optimizer, (optimizer,), {})
        rescuer.after_step(optimizer)
        spent += time.thread_time() - began
    assert rescuer.describe()["step"] == CALLS
    return spent / CALLS * 1e6


print(json.dumps({blocks: microseconds(blocks) for blocks in (1, 50)}))
