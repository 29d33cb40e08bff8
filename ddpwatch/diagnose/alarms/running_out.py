"""The words of `memory_running_out` and `disk_running_out`."""

from ddpwatch import masking, text
from ddpwatch.diagnose.alarms.growth import SteadyGrowth
from ddpwatch.diagnose.alarms.next_checkpoint import Shortage
from ddpwatch.model import AlarmEvent, EventName
from ddpwatch.model.trends import Capacity


def _size(count: float) -> str:
    power = next((n for n in (4, 3, 2) if count >= 1024**n), 1)
    amount = count / 1024**power
    return f"{amount:.{int(amount < 10)}f} {'KMGT'[power - 1]}iB"


def _path(path: str) -> str:
    return path if len(path) <= 200 else "…" + path[-200:]


def _story(growth: SteadyGrowth, capacity: Capacity) -> str:
    return (
        f"has grown steadily by {_size(growth.grown)} in {text.duration(growth.span_s)}, and"
        f" {_size(capacity.free)} of {_size(capacity.used + capacity.free)} is left"
    )


def memory(growth: SteadyGrowth, capacity: Capacity, *, shared: bool, workers: bool) -> AlarmEvent:
    """`shared` or `workers` is set if most of the job's memory is there."""
    if shared:
        look = "Most is shared memory: look for files left in /dev/shm, or batches that are kept"
    elif workers:
        look = (
            "Most is in the ranks' child processes: loader workers copy the Python lists and dicts"
            " that they read, so keep a dataset's index in arrays, or use fewer workers"
        )
    else:
        look = "Look for a list or cache that grows with each step, or a loss kept without .item()"
    message = (
        f"memory will run out in about {text.duration(growth.left_s)}: the job's use"
        f" {_story(growth, capacity)} under {capacity.name}. Save a checkpoint now. {look}"
    )
    return AlarmEvent(EventName.MEMORY_RUNNING_OUT, message, {"left_s": round(growth.left_s, 1)})


def disk(growth: SteadyGrowth, capacity: Capacity) -> AlarmEvent:
    path = masking.redact(capacity.name)
    message = (
        f"the file system of {_path(path)} will be full in about {text.duration(growth.left_s)}:"
        f" its use {_story(growth, capacity)}. Free some room there, or have the job write less"
    )
    fields = {"path": path, "left_s": round(growth.left_s, 1)}
    return AlarmEvent(EventName.DISK_RUNNING_OUT, message, fields)


def checkpoint(shortage: Shortage, capacity: Capacity) -> AlarmEvent:
    path = masking.redact(shortage.path)
    fix = (
        "It is written beside the old one, and then renamed. Free some room there"
        if shortage.replaces
        else "Free some room there, or have the script keep fewer checkpoints"
    )
    message = (
        f"the next checkpoint will not fit: like {_path(path)}, it needs {_size(shortage.needed)},"
        f" and {_size(capacity.free)} is free. {fix}"
    )
    return AlarmEvent(EventName.DISK_RUNNING_OUT, message, {"path": path, "left_s": None})
