"""srun with one task for each rank, on a real SLURM."""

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
    task_script,
    told_and_spared,
)
from tests.support.sandbox import require

EACH = "ddpwatch run -- python train.py"


@pytest.fixture
def srun(slurm, typed):
    def start(line, body, *words, **options):
        return typed(slurm, line, task_script("srun", body, *words, **options))

    yield start
    slurm.run("scancel", "--user=root")
    wait_for(lambda: not slurm.run("squeue", "--noheader"))


def test_the_recipe_leaves_a_healthy_job_alone(srun):
    left_alone(srun(recipe("slurm.md", "srun"), HEALTHY))


@pytest.mark.parametrize("meeting", ["env", "tcp"])
def test_the_recipe_names_and_ends_a_deadlock(srun, meeting):
    named(srun(recipe("slurm.md", "srun"), DEADLOCK, meeting))


def test_a_short_job_gets_no_warning(srun):
    left_alone(srun(f"srun -n3 -N2 --wait=0 {EACH}", ""))


def test_a_crash_is_blamed_on_its_rank_by_every_task(srun):
    named(srun(recipe("slurm.md", "srun"), HEALTHY + CRASH), 1, "crash")


def test_a_crash_before_the_ranks_meet_has_the_tasks_number(srun):
    run = srun(f"srun -n2 {EACH}", "", first="assert rank != 1")
    assert run.process.wait(180)  # srun ends the other task, and gives the higher code
    assert [event["culprits"] for event in run.events("rank_crashed")] == [[1]]


def test_tasks_on_two_nodes_restart_together(srun):
    run = srun("srun -n3 -N2 --wait=0 ddpwatch run --max-restarts=1 -- python train.py", DEADLOCK)
    run.finish(0)
    assert [event["culprits"] for event in run.events("hang_detected")] == [[1]] * 3
    assert run.stdout.count(" finished\n") == 3


@pytest.mark.parametrize("exported", ["RANK=0 WORLD_SIZE=3", "NODE_RANK=0 NNODES=2"])
def test_variables_that_the_batch_shell_exported_to_every_task(srun, exported):
    named(srun(f"MASTER_ADDR=127.0.0.1 {exported} srun -n3 -N2 -K0 -W0 {EACH}", DEADLOCK))


def test_ranks_that_meet_at_a_file_need_a_store(srun):
    run = srun(f"DDPWATCH_HANG_TIMEOUT=2 srun -n3 --wait=0 {EACH}", SLEEPS, "file").finish(0)
    assert ["--store" in event["message"] for event in run.events("node_unwatched")] == [True] * 3


def test_ranks_that_meet_at_a_file_are_watched_with_a_store(srun):
    line = "srun -n3 -K0 -W0 ddpwatch --store=ash:29400 run -- python train.py"
    named(srun(line, DEADLOCK, "file"))


@pytest.mark.parametrize("nodes", ["--nodelist=ash", "--nodelist=elm", "--nodes=2"])
def test_in_front_of_srun_nothing_is_ended(srun, nodes):
    line = f"ddpwatch --hang-timeout=2 --max-stall=4 run -- srun -n3 -W0 {nodes} python train.py"
    told_and_spared(srun(line, SLEEPS), "srun ddpwatch run -- python")


def test_in_front_of_srun_a_deadlock_on_this_node_is_still_reported(srun):
    run = srun("exec ddpwatch run -- srun -n3 --nodelist=ash python train.py", DEADLOCK)
    assert run.await_event("hang_detected")["culprits"] == [1]
    assert [incident["action"] for incident in run.incidents()] == ["report"]


def test_in_front_of_an_mpirun_that_spans_nodes_nothing_is_ended(slurm, typed):
    require("mpirun")
    mpirun = "mpirun --allow-run-as-root -n 3 --map-by node"
    line = f"salloc -N2 -n4 ddpwatch --hang-timeout=2 run -- {mpirun} python train.py"
    told_and_spared(typed(slurm, line, task_script("mpirun", SLEEPS)), "mpirun ddpwatch run --")
