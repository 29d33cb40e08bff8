"""A watchdog for each of srun's or mpirun's tasks."""

import pytest

from ddpwatch.cluster import node_config
from ddpwatch.probe.system import tasks
from ddpwatch.probe.system.tasks import Task


def variables(words):
    return dict(pair.split("=") for pair in words.split())


@pytest.mark.parametrize(
    ("words", "task"),
    [
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4", (1, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 PMI_RANK=5 PMI_SIZE=8", (5, 8)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=3", None),
        ("PMI_RANK=-1 PMI_SIZE=3", None),
        ("PMI_RANK=9999998 PMI_SIZE=9999999", None),
    ],
)
def test_which_task_a_process_is(words, task):
    assert tasks.find(variables(words)) == task


@pytest.mark.parametrize(
    ("words", "place"),
    [
        ("RANK=3 WORLD_SIZE=4", (3, 4)),
        ("RANK=0 WORLD_SIZE=4", None),
        ("NODE_RANK=1 NNODES=2", None),
        ("NODE_RANK=1 NNODES=2 RANK=3 WORLD_SIZE=4", (3, 4)),
        ("GROUP_RANK=1 GROUP_WORLD_SIZE=4", (1, 4)),
    ],
)
def test_no_two_tasks_take_one_number(words, place):
    found = node_config.from_variables(variables(f"MASTER_ADDR=a {words}"), None, Task(3, 4))
    assert (found and (found.index, found.count)) == place
