"""A healthy job that keeps pausing, in the places and ways that real ones do.

Usage: irregular.py SEED SECONDS. Every rank draws the same pauses, so all know whose turn it is.
"""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

SEED, SECONDS = int(sys.argv[1]), float(sys.argv[2])
LONGEST_S = SECONDS / 12
# A device call or backward pass that stands still for a minute is, by the rule, a hang.
LONGEST_IN_BACKWARD_S = min(LONGEST_S, 30)


class SlowDisk(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index


def sleep(seconds):
    time.sleep(seconds)


def load(seconds):
    list(DataLoader(SlowDisk(seconds), num_workers=1))


def lock(seconds):
    held = threading.Lock()
    held.acquire()
    threading.Timer(seconds, held.release).start()
    held.acquire()


def child(seconds):
    subprocess.run(["sleep", str(seconds)], check=True)


def checkpoint(seconds):
    end = time.monotonic() + seconds
    with Path(f"checkpoint-{dist.get_rank()}").open("wb", buffering=0) as file:
        while time.monotonic() < end:
            file.write(bytes(4096))
            time.sleep(0.2)


def evaluate(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(100_000))
        time.sleep(0.1)


def starve(seconds):
    """Nothing in the rank runs, not even the probe, as when it is swapped out."""
    with subprocess.Popen(["sh", "-c", f"sleep {seconds + 1}; kill -CONT {os.getpid()}"]):
        os.kill(os.getpid(), signal.SIGSTOP)


def backward(seconds):
    step(lambda _: time.sleep(seconds))


def step(hook=None):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8)).pow(2).mean()
    if hook:
        loss.register_hook(hook)
    loss.backward()
    optimizer.step()


def time_is_up():
    up = torch.tensor(int(time.monotonic() - started > SECONDS))
    dist.broadcast(up, 0)
    return bool(up)


dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
draw, started, ranks = random.Random(SEED), time.monotonic(), range(dist.get_world_size())
while not time_is_up():
    # Quick steps come first, so that the pause is far from what the watchdog has learnt.
    pace = draw.choice([0.01, 0.05, 0.3])
    for _ in range(draw.randint(3, 30)):
        step()
        time.sleep(pace)
    pause = draw.choice([sleep, load, lock, child, checkpoint, evaluate, starve, backward])
    longest = LONGEST_IN_BACKWARD_S if pause in (backward, starve) else LONGEST_S
    seconds = round(longest * draw.random() ** 3, 2)
    who = sorted(draw.sample(ranks, draw.choice([1, 1, 1, len(ranks)])))
    if dist.get_rank() == 0:
        print(f"pause {pause.__name__} {seconds} s on {who}", flush=True)
    if dist.get_rank() in who:
        pause(seconds)
    elif pause is backward:
        step()
    if draw.random() < 0.5:
        dist.barrier()
os.write(1, b"finished\n")
dist.destroy_process_group()
