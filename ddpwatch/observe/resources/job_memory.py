"""How much private memory a job's processes use."""

from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch.observe.resources.cpu_waits import family
from ddpwatch.probe.system.cgroups import number, read


@dataclass(frozen=True, slots=True)
class JobMemory:
    """Bytes, without shared memory."""

    ranks: int
    children: int


def _private_bytes(pid: int) -> int:
    # A forked worker's resident size stays the same while it copies its parent's pages.
    rollup = read(f"/proc/{pid}/smaps_rollup")
    return number(rollup, "Pss_Anon") or number(read(f"/proc/{pid}/status"), "RssAnon")


def job_memory(pids: Sequence[int]) -> JobMemory:
    """The kernel walks all their pages, so call it only on suspicion, and off the loop's thread."""
    children = {child for pid in pids for child in family(pid)} - set(pids)
    return JobMemory(sum(map(_private_bytes, pids)), sum(map(_private_bytes, children)))
