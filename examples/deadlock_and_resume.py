"""A DDP job with a bug: one rank leaves the training loop early, and the ranks deadlock.

It keeps no checkpoint. With `ddpwatch.resumable`, a restart still ends with the very weights of
a run that had no fault. It uses NCCL if every rank can have a GPU, and gloo otherwise.

    ddpwatch torchrun --nproc-per-node=3 --max-restarts=1 examples/deadlock_and_resume.py
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import ddpwatch

parser = argparse.ArgumentParser()
parser.add_argument("--faults", type=int, nargs="*", default=[70], help="a step for each attempt")
failing_step = parser.parse_args().faults[ddpwatch.attempt() :][:1]

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)
rows = torch.randn(600, 8)
loader = DataLoader(rows, batch_size=2, sampler=DistributedSampler(rows))
net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 1, bias=False)).to(device)
model = DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step, batch in ddpwatch.resumable(enumerate(loader), model=model, optimizer=optimizer):
    # The bug: a read that fails on one rank, which then leaves the loop alone. It works next time.
    if rank == 1 and step in failing_step:
        break
    optimizer.zero_grad()
    loss = (model(batch.to(device)) - 1).pow(2).mean()
    loss.backward()
    optimizer.step()
    time.sleep(0.04)  # a real step takes time

dist.barrier()
if rank == 0:
    print(f"finished with weights {net[1].weight.double().sum().item()!r}")
dist.destroy_process_group()
