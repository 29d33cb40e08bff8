"""The ranks of a job that was started without ddpwatch, found from outside."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from ddpwatch.model import Child, RankSample, State
from ddpwatch.observe import procfs, stacks
from ddpwatch.observe.stacks import Dump

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_GROUP_THREADS = ("pt_gloo", "gloo_", "pt_nccl")


@dataclass(frozen=True, slots=True)
class Found:
    ranks: tuple[RankSample, ...]
    numbered: bool  # by RANK or LOCAL_RANK; otherwise in the order in which they started
    denied: bool
    error: str | None


def _variables(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def _number(process: psutil.Process) -> int | None:
    variables = _variables(process)
    value = variables.get("RANK") or variables.get("LOCAL_RANK") or ""
    return int(value) if value.isdecimal() else None


def _has_group(process: psutil.Process) -> bool:
    threads = (procfs.stat(process.pid, tid) for tid in procfs.thread_ids(process.pid))
    return any(stat and stat.name.startswith(_GROUP_THREADS) for stat in threads)


def _spawned(process: psutil.Process) -> bool:
    try:
        return any("spawn_main" in word for word in process.cmdline())
    except psutil.Error:
        return False


def _family(process: psutil.Process) -> list[psutil.Process]:
    """The Python processes of the job, given its launcher, one of its ranks, or a rank's child."""
    top = process
    while (
        (parent := top.parent())
        and parent.pid > 1
        and (
            _number(top) is not None
            or _spawned(top)
            or (procfs.LOCAL.is_python(parent.pid) and _has_group(parent))
        )
    ):
        top = parent
    members = [top, *top.children(recursive=True)]
    if top != process and not procfs.LOCAL.is_python(
        top.pid
    ):  # a shell or a scheduler, which may have other jobs
        own = [_variables(process).get(name) for name in _JOB_VARIABLES]
        members = [
            p
            for p in members
            if [_variables(p).get(name) for name in _JOB_VARIABLES] == own
            and _number(p) is not None
        ]
    return sorted(
        (p for p in members if procfs.LOCAL.is_python(p.pid)),
        key=lambda p: (p.create_time(), p.pid),
    )


def _pick(
    family: list[psutil.Process], dumps: dict[int, Dump]
) -> tuple[dict[int, psutil.Process], bool]:
    def spawn_rank(process: psutil.Process) -> bool:
        frames = [f for t in dumps[process.pid].threads for f in t.frames]
        wrapped = any(
            f.function == "_wrap" and f.file.endswith("torch/multiprocessing/spawn.py")
            for f in frames
        )
        return wrapped and not any(f.function == "_worker_loop" for f in frames)

    if spawned := [process for process in family if spawn_rank(process)]:
        return dict(enumerate(spawned)), False
    ranks: dict[int, psutil.Process] = {}
    # Children inherit RANK: the one with a process group is the rank, or else the oldest.
    for process in sorted(family, key=lambda p: not _has_group(p)):
        if (number := _number(process)) is not None:
            ranks.setdefault(number, process)
    grouped = [p for p in family if _has_group(p) and p not in ranks.values()]
    if ranks:
        # Under Lightning's launcher the parent is rank 0, and has no variable to say so.
        return ({0: grouped[0]} if grouped else {}) | ranks, True
    return dict(enumerate(grouped or family[:1])), len(grouped) <= 1


def find(pid: int) -> Found:
    """Raises psutil.Error if there is no such process."""
    family = _family(psutil.Process(pid))
    with ThreadPoolExecutor(16) as pool:
        dumps = dict(
            zip((p.pid for p in family), pool.map(lambda p: stacks.spy(p.pid), family), strict=True)
        )
    ranks, numbered = _pick(family, dumps)

    def state(process: psutil.Process) -> State:
        stat = procfs.stat(process.pid)
        return stat.state if stat else State.EXITED

    samples = []
    for number, process in sorted(ranks.items()):
        children = []
        with contextlib.suppress(psutil.Error):
            others = {
                p
                for r in ranks.values()
                if r != process and process in r.parents()
                for p in (r, *r.children(True))
            }
            children = [
                Child(c.pid, c.name(), state(c), dumps[c.pid].threads)
                for c in process.children(True)
                if c.pid in dumps and c not in others
            ]
        on_gpu = any(
            stat and stat.name.startswith("cuda")
            for stat in (procfs.stat(process.pid, t) for t in procfs.thread_ids(process.pid))
        )
        samples.append(
            RankSample(
                number,
                state(process),
                pid=process.pid,
                distributed=len(ranks) > 1,
                cuda=on_gpu,
                threads=dumps[process.pid].threads,
                children=tuple(children),
            )
        )
    own = [dumps[process.pid] for process in ranks.values()]
    return Found(
        tuple(samples),
        numbered,
        any(d.denied for d in own),
        next((d.error for d in own if d.error), None),
    )
