"""What is behind a descriptor or a path: its mount, its peer, or the holder of its lock.

Only /proc is read. The path itself is never opened, since it may be on a dead mount.
"""

import contextlib
import ipaddress
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ddpwatch import text
from ddpwatch.observe.processes.procfs import LOCAL, read_whole
from ddpwatch.probe.system import cgroups

ESTABLISHED = 1
CONNECTING = 2
LISTENING = 10
_HELD_LOCK = re.compile(r"^\d+: +\w+ +\w+ +\w+ +(\d+) ", re.M)


@dataclass(frozen=True, slots=True)
class TcpSocket:
    inode: int
    state: int
    local: tuple[str, int]
    peer: tuple[str, int]


def link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return text.unicode(os.readlink(f"/proc/{pid}/{name}"))
    return ""


def mount(pid: int, path: str, proc: Path = cgroups.PROC) -> str:
    """Names the mount that holds the path, as `/data (nfs4, server:/export)`."""
    # Of two mounts at one place, the later hides the earlier.
    mounts = reversed(cgroups.mounts(pid, proc))
    above = (each for each in mounts if f"{path}/".startswith(each.point.rstrip("/") + "/"))
    found = max(above, key=lambda each: len(each.point), default=None)
    return text.unicode(f"{found.point} ({found.kind}, {found.source})") if found else ""


def _endpoint(word: str) -> tuple[str, int]:
    digits, _, port = word.partition(":")
    parts = (int(digits[i : i + 8], 16) for i in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(part.to_bytes(4, sys.byteorder) for part in parts))
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)


def parse_tcp(table: str) -> list[TcpSocket]:
    found = []
    for words in map(str.split, table.splitlines()):
        with contextlib.suppress(ValueError, IndexError, OverflowError):
            if inode := int(words[9]):  # one in TIME_WAIT has none
                local = _endpoint(words[1])
                peer = _endpoint(words[2])
                found.append(TcpSocket(inode, int(words[3], 16), local, peer))
    return found


def tcp_sockets(pid: int) -> list[TcpSocket] | None:
    """Lists the sockets of the process's network namespace, or None if the kernel lists none."""
    table = read_whole(f"{pid}/net/tcp") + read_whole(f"{pid}/net/tcp6")
    return parse_tcp(table) if table else None


def unix_path(pid: int, inode: int) -> str:
    rows = (line.split(maxsplit=7) for line in read_whole(f"{pid}/net/unix").splitlines())
    return next((row[7] for row in rows if len(row) == 8 and row[6] == str(inode)), "")


def lock_holders(path: str) -> tuple[int, ...]:
    """Returns the processes that hold a lock on the file, as far as we may see them."""

    def holds(pid: int) -> bool:
        own = (name for name in LOCAL.descriptors(pid) if link(pid, f"fd/{name}") == path)
        return any("\nlock:" in read_whole(f"{pid}/fdinfo/{name}") for name in own)

    return tuple(filter(holds, sorted(set(map(int, _HELD_LOCK.findall(read_whole("locks")))))))


def holders(target: str, among: list[int]) -> tuple[int, ...]:
    """Returns the processes that have the pipe or file open."""
    return tuple(pid for pid in sorted(among) if target in LOCAL.open_targets(pid))
