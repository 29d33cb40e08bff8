"""Open MPI's mpirun, with ddpwatch before it and after it."""

import pytest

from tests.support.launchers import (
    CRASH,
    DEADLOCK,
    HEALTHY,
    left_alone,
    named,
    recipe,
    task_script,
)
from tests.support.sandbox import require

ENV = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
}
BEFORE, AFTER = "ddpwatch run -- mpirun", "mpirun"
both = pytest.mark.parametrize("form", [BEFORE, AFTER], ids=["before", "after"])


@pytest.fixture
def mpirun(machine, typed):
    require("mpirun")

    def start(form, body, env=None, **options):
        script = task_script("mpirun", body, **options)
        return typed(machine, recipe("launchers.md", form), script, {**ENV, **(env or {})})

    return start


@both
def test_a_healthy_job_is_left_alone(mpirun, form):
    left_alone(mpirun(form, HEALTHY))


@both
def test_a_deadlock_is_named_and_ended(mpirun, form):
    named(mpirun(form, DEADLOCK))


@both
def test_a_crash_is_blamed_on_its_rank(mpirun, form):
    named(mpirun(form, HEALTHY + CRASH), 1, "crash")


@both
def test_a_restart(mpirun, form):
    run = mpirun(form, DEADLOCK, {"DDPWATCH_MAX_RESTARTS": 1}).finish(0)
    assert run.events("hang_detected")
    assert run.stdout.count(" finished\n") == 3


@both
def test_a_crash_before_the_ranks_meet(mpirun, form):
    run = mpirun(form, "", first="assert rank != 1").finish(1)
    assert [event["culprits"] for event in run.events("rank_crashed")] == [[1]]


def test_a_rank_that_never_comes_to_the_meeting(mpirun):
    first = "time.sleep(999 * (rank == 1))  # here"
    named(mpirun(BEFORE, "", {"DDPWATCH_HANG_TIMEOUT": 8}, first=first), tier="silent")


def test_dump_numbers_the_ranks_of_a_job_without_ddpwatch(machine, typed):
    require("mpirun")
    script = task_script("mpirun", 'say(f"is {os.getpid()}")\ntime.sleep(999)')
    run = typed(machine, "mpirun -n 3 python train.py", script, ENV)
    pid = run.await_output(r"(?s)(?: is (\d+)\n.*){3}")[1]
    assert "ranks 0-2" in machine.run("ddpwatch", "dump", pid)
