"""A process's place among the tasks that srun or mpirun has started."""

from __future__ import annotations

from typing import Mapping, NamedTuple

# mpirun comes first, since it may itself run in a step of SLURM's. A batch script has
# SLURM_PROCID and SLURM_NTASKS too, but is no step.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_MAX_DIGITS = 6


class Task(NamedTuple):
    number: int
    total: int


def find(variables: Mapping[str, str]) -> Task | None:
    """Returns None unless it is one of several."""
    for names in _VARIABLES:
        texts = [variables.get(name, "") for name in names]
        if all(text.isdecimal() and len(text) <= _MAX_DIGITS for text in texts):
            task = Task(*map(int, texts))
            if task.total > max(1, task.number):
                return task
    return None
