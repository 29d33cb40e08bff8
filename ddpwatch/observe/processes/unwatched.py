"""The ranks of a job that was started without ddpwatch, found from outside."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from ddpwatch.model import Child, RankSample, State
from ddpwatch.observe import stacks
from ddpwatch.observe.processes import procfs
from ddpwatch.observe.stacks import Dump
from ddpwatch.probe.system import tasks

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True, slots=True)
class UnwatchedJob:
    ranks: tuple[RankSample, ...]
    numbered: bool  # by the launcher's variables; otherwise in the order in which they started
    denied: bool
    error: str | None


def _variables(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def _rank_variable(process: psutil.Process) -> int | None:
    variables = _variables(process)
    value = variables.get("RANK") or variables.get("LOCAL_RANK") or ""
    if value.isdecimal():
        return int(value)
    # A task that starts ranks of its own has no group, and is none of them.
    task = tasks.find(variables)
    return task.number if task and not _spawned(process) and _has_group(process) else None


def _has_thread(process: psutil.Process, *prefixes: str) -> bool:
    return any(stat.name.startswith(prefixes) for stat in procfs.LOCAL.thread_stats(process.pid))


def _has_group(process: psutil.Process) -> bool:
    return _has_thread(process, "pt_gloo", "gloo_", "pt_nccl")


def _job_key(process: psutil.Process) -> list[str | None]:
    return list(map(_variables(process).get, _JOB_VARIABLES))


def _spawned(process: psutil.Process) -> bool:
    try:
        return any("spawn_main" in word for word in process.cmdline())
    except psutil.Error:
        return False


def _job_processes(process: psutil.Process) -> list[psutil.Process]:
    """Returns the job's Python processes, given its launcher, a rank, or a rank's child."""
    top = process
    is_python = procfs.LOCAL.is_python
    while (parent := top.parent()) and parent.pid > 1:
        launched = _rank_variable(top) is not None or _spawned(top)
        if not launched and not (is_python(parent.pid) and _has_group(parent)):
            break
        top = parent
    members = [top, *top.children(recursive=True)]
    if top != process and not is_python(top.pid):  # a shell or scheduler, perhaps with other jobs
        own = _job_key(process)
        members = [p for p in members if _job_key(p) == own and _rank_variable(p) is not None]
    return sorted((p for p in members if is_python(p.pid)), key=lambda p: (p.create_time(), p.pid))


def _assign_ranks(
    processes: list[psutil.Process], dumps: dict[int, Dump]
) -> tuple[dict[int, psutil.Process], bool]:
    def spawn_rank(process: psutil.Process) -> bool:
        frames = [f for t in dumps[process.pid].threads for f in t.frames]
        wrapped = any(
            f.function == "_wrap" and f.file.endswith("torch/multiprocessing/spawn.py")
            for f in frames
        )
        return wrapped and not any(f.function == "_worker_loop" for f in frames)

    if spawned := [process for process in processes if spawn_rank(process)]:
        return dict(enumerate(spawned)), False
    ranks: dict[int, psutil.Process] = {}
    # Children inherit RANK: the one with a process group is the rank, or else the oldest.
    for process in sorted(processes, key=lambda p: not _has_group(p)):
        if (number := _rank_variable(process)) is not None:
            ranks.setdefault(number, process)
    grouped = [p for p in processes if _has_group(p) and p not in ranks.values()]
    if ranks:
        # Under Lightning's launcher the parent is rank 0, and has no variable to say so.
        return ({0: grouped[0]} if grouped else {}) | ranks, True
    return dict(enumerate(grouped or processes[:1])), len(grouped) <= 1


def find(pid: int) -> UnwatchedJob:
    """Raises psutil.Error if there is no such process."""
    processes = _job_processes(psutil.Process(pid))
    with ThreadPoolExecutor(16) as pool:
        pids = [process.pid for process in processes]
        dumps = dict(zip(pids, pool.map(stacks.spy, pids), strict=True))
    ranks, numbered = _assign_ranks(processes, dumps)

    def state(process: psutil.Process) -> State:
        stat = procfs.stat(process.pid)
        return stat.state if stat else State.EXITED

    samples = []
    for number, process in sorted(ranks.items()):
        children = []
        with contextlib.suppress(psutil.Error):
            below = [r for r in ranks.values() if r != process and process in r.parents()]
            others = {p for rank in below for p in (rank, *rank.children(True))}
            children = [
                Child(c.pid, c.name(), state(c), dumps[c.pid].threads)
                for c in process.children(True)
                if c.pid in dumps and c not in others
            ]
        samples.append(
            RankSample(
                number,
                state(process),
                pid=process.pid,
                distributed=len(ranks) > 1,
                cuda=_has_thread(process, "cuda"),
                threads=dumps[process.pid].threads,
                children=tuple(children),
            )
        )
    own = [dumps[process.pid] for process in ranks.values()]
    error = next((dump.error for dump in own if dump.error), None)
    return UnwatchedJob(tuple(samples), numbered, any(dump.denied for dump in own), error)
