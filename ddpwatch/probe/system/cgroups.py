"""The cgroups of a process, of version 1 or 2."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..files import real_open

PROC = Path("/proc")


class Mount(NamedTuple):
    device: str  # major:minor
    root: str
    point: str
    kind: str
    source: str
    options: list[str]


def read(path: Path | str) -> str:
    """Returns a small file of /proc or /sys; empty if it can't be read."""
    try:
        with real_open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="surrogateescape")
    except OSError:
        return ""


def number(counters: str, name: str) -> int:
    """Reads lines such as `name 12` or `name: 12 kB`. Returns 0 if there is none."""
    found = re.search(rf"\n{name}:?\s+(\d+)( kB)?", f"\n{counters}")
    return int(found[1]) * (1024 if found[2] else 1) if found else 0


def mounts(pid: int, proc: Path = PROC) -> list[Mount]:
    found = []
    for line in read(proc / f"{pid}/mountinfo").split("\n"):
        words = [re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), w) for w in line.split(" ")]
        if len(words) >= 10:
            kind, source, options = words[-3:]
            found.append(Mount(words[2], words[3], words[4], kind, source, options.split(",")))
    return found


def folders(pid: int, controller: str, proc: Path = PROC) -> list[Path]:
    """Lists the folders of the process's cgroup and of each ancestor that its container shows."""
    lines = (line.split(":", 2) for line in read(proc / f"{pid}/cgroup").splitlines())
    groups = {name: path for _, names, path in lines for name in names.split(",")}
    kind = "cgroup" if controller in groups else "cgroup2"
    group = PurePosixPath(groups.get(controller) or groups.get("") or "")
    for mount in mounts(pid, proc):
        serves = mount.kind == kind and (kind == "cgroup2" or controller in mount.options)
        if serves and PurePosixPath(mount.root) in (group, *group.parents):
            top = proc / f"{pid}/root{mount.point}"
            below = group.relative_to(mount.root)
            return [top / level for level in (below, *below.parents)]
    return []
