"""DeepSpeed's launcher and engine, with ZeRO on the CPU."""

import textwrap

import pytest

from tests.support.launchers import (
    CRASH,
    DEADLOCK,
    HEALTHY,
    SLEEPS,
    left_alone,
    named,
    recipe,
    require_installed,
    told_and_spared,
)
from tests.support.sandbox import require

START = """\
import os, time
import deepspeed, torch
import torch.distributed as dist

layer = torch.nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=layer,
    optimizer=torch.optim.AdamW(layer.parameters()),
    config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}},
)
RANK = dist.get_rank()

def train(steps):
    for _ in range(steps):
        engine.backward(engine(torch.randn(4, 8)).pow(2).mean())
        engine.step()

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))

train(5)
"""
# Stands in for ssh: it runs the command here, but with a /dev/shm of its own.
SSH = """\
#!/bin/bash
until [[ $1 == host? ]]; do shift; done
shift
exec unshare --mount bash -c "mount -t tmpfs none /dev/shm; $*"
"""
END = 'os.write(1, f"rank {RANK} finished\\n".encode())\n'


@pytest.fixture
def deepspeed(machine, typed):
    require_installed("deepspeed")

    def start(line, body):
        return typed(machine, line, START + textwrap.dedent(body) + END, {"DS_ACCELERATOR": "cpu"})

    return start


def one_node():
    return recipe("launchers.md", "ddpwatch run -- deepspeed --num_gpus")


def test_a_healthy_job_is_left_alone(deepspeed):
    left_alone(deepspeed(one_node(), HEALTHY))


def test_a_deadlock_is_named_and_ended(deepspeed):
    named(deepspeed(one_node(), DEADLOCK))


def test_a_crash_is_blamed_on_its_rank(deepspeed):
    named(deepspeed(one_node(), CRASH), 1, "crash")


def test_a_deadlock_across_nodes_that_each_run_the_launcher(deepspeed, tmp_path):
    (tmp_path / "hostfile").write_text("host0 slots=2\nhost1 slots=1\n")
    node = recipe("launchers.md", "ddpwatch run -- deepspeed --no_ssh").replace(
        "host0", "localhost"
    )
    named(deepspeed(f"(N=1; {node}) & (N=0; {node}); wait $!", DEADLOCK))


def test_ranks_that_pdsh_starts_are_not_ended(deepspeed, tmp_path):
    require("pdsh")
    (tmp_path / "hostfile").write_text("host0 slots=1\nhost1 slots=1\n")
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    launcher = "deepspeed --hostfile=hostfile --master_addr=localhost train.py"
    run = deepspeed(f"PATH=$PWD:$PATH ddpwatch --hang-timeout=2 run -- {launcher}", SLEEPS)
    told_and_spared(run, "deepspeed --no_ssh", ranks=2)
