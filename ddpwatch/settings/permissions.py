"""Whether another user could decide what a file says. Root does not count as another."""

import contextlib
import grp
import os
import pwd
import shlex
import stat
from pathlib import Path

# Inside a rootless container, this id owns the folders that are root's outside it.
_UNMAPPED_UID = 65534


def exposure(file: Path, opened: os.stat_result) -> str | None:
    """Says how another user can write or replace the file, and the fix; None if none can.

    `opened` is from the descriptor that was read, so a file that was swapped in is judged too.
    """
    ours = {0, os.geteuid()}
    holders = {file.parent.resolve(), file.resolve().parent}
    entries = [(file, opened), *((path, path.lstat()) for path in _way_to(file, []))]
    for path, status in entries:
        above = stat.S_ISDIR(status.st_mode) and path.resolve() not in holders
        if status.st_uid not in ours and not (above and status.st_uid == _UNMAPPED_UID):
            return f"{path} belongs to another user; use a file and a folder of your own"
        if _others_may_write(path, status):
            return f"other users can write {path}; run `chmod go-w {shlex.quote(str(path))}`"
    return None


def _way_to(path: Path, found: list[Path]) -> list[Path]:
    """Adds every folder and link that is passed through to open the path."""
    for entry in (path, *path.parents):
        if entry not in found:
            found.append(entry)
            if entry.is_symlink():
                _way_to(entry.parent / entry.readlink(), found)
    return found


def _others_may_write(path: Path, status: os.stat_result) -> bool:
    mode = status.st_mode
    if stat.S_ISLNK(mode):
        return False  # a link's mode means nothing
    # In a sticky folder, such as /tmp, only an entry's owner can replace it. Kubernetes mounts
    # a ConfigMap read-only, with mode 777.
    if stat.S_ISDIR(mode) and (mode & stat.S_ISVTX or os.statvfs(path).f_flag & os.ST_RDONLY):
        return False
    return bool(mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _group_is_own(path, status)))


def _group_is_own(path: Path, status: os.stat_result) -> bool:
    """Many systems give each user a group of one, and let that group write every new file."""
    with contextlib.suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(path):
            return False  # the group's bits then stand for whoever the ACL names
    try:
        user = pwd.getpwuid(status.st_uid).pw_name
        group = grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    # Containers put any user in root's group.
    return group.gr_gid != 0 and {group.gr_name, *group.gr_mem} == {user}
