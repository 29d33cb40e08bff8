"""How much more memory this process and its children may take."""

import contextlib
from pathlib import Path

import psutil


def free_memory(
    cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> int:
    """In bytes: the machine's, or less under a container's or a scheduler's limit."""
    free = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError):
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:
                    free += _headroom(cgroups / level, "memory.max", ("anon", "shmem"))
                elif "memory" in controllers.split(","):
                    used = ("total_rss", "total_shmem")
                    free += _headroom(cgroups / "memory" / level, "memory.limit_in_bytes", used)
    return max(0, min(free))


def _headroom(group: Path, limit: str, used: tuple[str, ...]) -> list[int]:
    """The page cache grows to any limit but can be reclaimed, so it does not count as used."""
    try:
        counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        return [int((group / limit).read_text()) - sum(int(counts.get(name, 0)) for name in used)]
    except (OSError, ValueError):
        return []
