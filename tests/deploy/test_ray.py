"""Ray Train, on a Ray that the script starts and on one that was started elsewhere."""

import pytest

from tests.support.harness import wait_for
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

ENV = {"RAY_USAGE_STATS_ENABLED": 0, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
LOCAL = 'address="local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20'
SCRIPT = """\
import os, time
import ray, ray.train.torch, torch
import torch.distributed as dist

def work():
    RANK = ray.train.get_context().get_world_rank()
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).pow(2).mean().backward()
            optimizer.step()

    def compute(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            sum(range(10_000))

    train(5)
    ray.train.report(dict(step=5))
{body}
    open(f"{folder}/{{RANK}}.done", "w").close()

ray.init({init})
ray.train.torch.TorchTrainer(
    work,
    scaling_config=ray.train.ScalingConfig(num_workers=3),
    run_config=ray.train.RunConfig(storage_path="{folder}/results"),
).fit()
for name in os.listdir("{folder}"):
    if name.endswith(".done"):
        print(name, "finished")
"""


@pytest.fixture
def fit(machine, typed, tmp_path):
    require_installed("ray")
    machine.env.update({name: str(value) for name, value in ENV.items()})
    # The path of one of Ray's sockets must be short.
    machine.run("sh", "-c", "mount -t tmpfs none /mnt")
    machine.env["RAY_TMPDIR"] = "/mnt"

    def start(body, init=LOCAL, env=None):
        script = SCRIPT.format(body=body, init=init, folder=tmp_path)
        return typed(machine, recipe("launchers.md", "ddpwatch run -- python"), script, env)

    return start


def test_a_healthy_job_is_left_alone(fit):
    left_alone(fit(HEALTHY))


def test_a_deadlock_is_named_and_ended(fit):
    named(fit(DEADLOCK))


def test_a_crash_is_blamed_on_its_rank(fit):
    named(fit(CRASH), 1, "crash")


def test_a_job_on_a_ray_that_was_started_elsewhere_is_not_ended(fit, machine, tmp_path):
    small = ["--num-cpus=3", "--include-dashboard=false", "--object-store-memory=100000000"]
    machine.serve("ray", "ray", "start", "--head", "--block", "--disable-usage-stats", *small)
    wait_for(lambda: "Ray runtime started" in (tmp_path / "ray.log").read_text())
    run = fit(SLEEPS, 'address="auto"', {"DDPWATCH_HANG_TIMEOUT": 5})
    told_and_spared(run, 'ray.init(address="local")')
    assert not run.incidents()
