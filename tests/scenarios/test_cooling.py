"""`--on-overheat pause`, with real ranks and the stand-in for NVIDIA's library."""

import re
import time

import pytest

from tests.support import nvml
from tests.support.harness import wait_for
from tests.support.jobs import job, unharmed
from tests.support.nvml import StandIn

# A step that is held for longer than the group's timeout would fail.
SCRIPT = job("""
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=8))
    with open(f"pid{RANK}", "w") as file:
        file.write(str(os.getpid()))
    stop, step = torch.zeros(1), 0
    while not stop:
        train(1)
        say(f"step {(step := step + 1)}")
        time.sleep(0.05)
        stop += os.path.exists("stop")
        dist.all_reduce(stop)
""")
FLAGS = "--on-overheat=pause", "--hang-timeout=6"


def last_steps(runs):
    said = "".join(run.stdout for run in runs)
    return dict(re.findall(r"rank (\d) step (\d+)", said))


def use_gpu(machine, run, rank):
    run.await_output(f"rank {rank} step 3")
    machine.set(0, pid=(run.folder / f"pid{rank}").read_text(), utilization=100)


@pytest.mark.parametrize("nodes", [1, 2])
def test_all_ranks_are_held_at_one_step_until_the_gpu_has_cooled(launch, loopback, tmp_path, nodes):
    machine = StandIn(tmp_path, count=1)
    if nodes == 1:
        runs = [launch.torchrun(SCRIPT, *FLAGS, env=machine.env)]
    else:
        runs = loopback.torchrun(SCRIPT, *FLAGS, nodes=2, env=machine.env)
    use_gpu(machine, runs[-1], 1)
    machine.set(0, temperature=94, throttle=nvml.THERMAL)
    assert "cool" in runs[0].await_event("job_paused")["message"]
    seen = {"steps": None, "since": 0.0}

    def has_stood_past_both_timeouts():
        if (steps := last_steps(runs)) != seen["steps"]:
            seen.update(steps=steps, since=time.monotonic())
        return time.monotonic() - seen["since"] > 10

    wait_for(has_stood_past_both_timeouts)
    assert len(set(seen["steps"].values())) == 1
    machine.set(0, temperature=60, throttle=0)
    runs[0].await_event("job_resumed")
    wait_for(lambda: last_steps(runs) != seen["steps"])
    (runs[0].folder / "stop").touch()
    for run in runs:
        unharmed(run, ranks=2 // nodes, pause_s=0)
        assert len(run.events("job_started")) == 1
        assert not run.events("stall_detected")


def test_a_gpu_of_another_job_holds_nothing(launch, tmp_path):
    machine = StandIn(tmp_path)
    run = launch.torchrun(SCRIPT, *FLAGS, env=machine.env)
    use_gpu(machine, run, 1)
    machine.set(0, temperature=80, throttle=nvml.POWER_CAP)
    machine.set(1, temperature=94, throttle=nvml.THERMAL)
    run.await_output("rank 1 step 250")
    (run.folder / "stop").touch()
    unharmed(run, pause_s=0)
    assert not run.events("job_paused")
