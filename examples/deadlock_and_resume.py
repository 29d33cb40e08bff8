"""A DDP job with a bug: one rank leaves the training loop early, and the ranks deadlock.

It saves a checkpoint after each step and loads it at start-up, which is what lets a restart resume.
It does not import ddpwatch. It uses NCCL if every rank can have a GPU, and gloo otherwise.

    ddpwatch torchrun --nproc-per-node=3 --max-restarts=1 examples/deadlock_and_resume.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
parser.add_argument(
    "--faults", type=int, nargs="*", default=[20], help="steps that fail, once each"
)
arguments = parser.parse_args()

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)
net, first_step = torch.nn.Linear(8, 1).to(device), 0
if arguments.checkpoint.exists():
    weights, first_step = torch.load(arguments.checkpoint, map_location=device, weights_only=True)
    net.load_state_dict(weights)
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if rank == 0:
    print(f"training from step {first_step} on {dist.get_backend()}")

for step in range(first_step, 40):
    torch.manual_seed(1000 * step + rank)
    batch = torch.randn(4, 8).to(device)
    # The bug: a read that fails on one rank, which then leaves the loop alone. It works next time.
    if rank == 1 and step in arguments.faults and step != first_step:
        break
    optimizer.zero_grad()
    loss = model(batch).pow(2).mean()
    loss.backward()
    optimizer.step()
    if rank == 0:
        draft = arguments.checkpoint.with_suffix(".tmp")
        torch.save((net.state_dict(), step + 1), draft)
        draft.replace(arguments.checkpoint)

dist.barrier()
if rank == 0:
    print(f"finished with weights {net.weight.sum().item():.9f}")
dist.destroy_process_group()
