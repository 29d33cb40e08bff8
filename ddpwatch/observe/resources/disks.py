"""The file systems that a job may write to, and the checkpoints on them."""

import contextlib
import itertools
import os
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ddpwatch.model import CheckpointUse
from ddpwatch.model.trends import Capacity, SavedFile
from ddpwatch.observe.resources.cpu_waits import family
from ddpwatch.probe.system import cgroups, open_files

SHARED_MEMORY = "/dev/shm"
MAX_PATHS = 64
MAX_FILES = 2000


@dataclass(frozen=True, slots=True)
class DiskReading:
    device: int
    at: float  # on the wall clock
    capacity: Capacity
    files: list[SavedFile] = field(default_factory=list)  # oldest first


class Disks:
    """Sees paths as the ranks do, which may be in another container. One thread at a time uses it.

    If `discover` or `read` blocks, `touching` says where; give that as `dead` to a new instance.
    """

    def __init__(self, pids: Sequence[int], dead: Sequence[str] = ()) -> None:
        self.pids = pids
        self.dead = tuple(dead)
        self._root = f"/proc/{pids[0]}/root"
        self._dead_folders = tuple(f"{path}/" for path in dead if path)
        self.touching: str | None = None
        self._folders: dict[int, str] = {}  # by device
        self._files: dict[CheckpointUse, tuple[int | None, int]] = {}  # device and size
        self._settled = True  # no size changed between the last two readings

    def _touch(self, path: str) -> str:
        if f"{path}/".startswith(self._dead_folders):
            raise TimeoutError(path)
        self.touching = path
        return self._root + path

    def _watch(self, path: str) -> int | None:
        """Returns the device of a path that need not exist.

        The first folder seen on it is its name.
        """
        with contextlib.suppress(OSError, ValueError):
            for folder in (path, os.path.dirname(path)):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(self._touch(folder))
                    if stat.S_ISDIR(status.st_mode):
                        self._folders.setdefault(status.st_dev, folder)
                        return status.st_dev
        return None

    def _paths(self, more: Sequence[str]) -> Iterator[str]:
        base = f"/proc/{self.pids[0]}"
        yield SHARED_MEMORY
        if "" not in self.dead:
            self.touching = ""  # the scan of open files does not say at which it is
            yield from [file.path for file in open_files.find(self.pids)]
        for name in ("cwd", "fd/1", "fd/2"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"{base}/{name}")
        yield from (*more, "/tmp")
        with contextlib.suppress(OSError):
            cwd = os.readlink(f"{base}/cwd")
            for word in cgroups.read(f"{base}/cmdline").split("\0")[1:]:
                yield os.path.normpath(os.path.join(cwd, word.rpartition("=")[2]))
        for variable in cgroups.read(f"{base}/environ").split("\0"):
            if ":" not in (value := variable.partition("=")[2]):
                yield value

    def discover(self, more: Sequence[str]) -> None:
        """Looks at open files, and at paths in the first rank's arguments and environment."""
        paths = dict.fromkeys(path for path in self._paths(more) if path.startswith("/"))
        for path in itertools.islice(paths, MAX_PATHS):
            self._watch(path)
        self.touching = None

    def _size(self, path: str) -> int:
        size = 0
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(place := self._touch(path))
            if not stat.S_ISDIR(status.st_mode):
                return status.st_size
            files = (f"{folder}/{name}" for folder, _, names in os.walk(place) for name in names)
            for file in itertools.islice(files, MAX_FILES):
                size += os.lstat(file).st_size
        return size

    def _measure(self, saves: Sequence[CheckpointUse]) -> None:
        """Again and again while the sizes change, since a save may go on in the background."""
        if self._settled and list(self._files) == saves:
            return
        known = self._files
        sizes = {path: self._size(path) for path in {save.path for save in saves}}
        self._files = {
            save: (known[save][0] if save in known else self._watch(save.path), sizes[save.path])
            for save in saves
        }
        self._settled = self._files == known

    def read(self, saves: Sequence[CheckpointUse]) -> list[DiskReading]:
        self._measure(saves)
        found = []
        for device, folder in list(self._folders.items()):
            try:
                room = os.statvfs(place := self._touch(folder))
                if os.stat(place).st_dev != device:
                    raise FileNotFoundError(folder)
            except OSError:
                del self._folders[device]
                self._files = {}
                continue
            if not room.f_blocks or room.f_flag & os.ST_RDONLY:
                del self._folders[device]
                continue
            used = room.f_blocks - room.f_bfree
            free = room.f_bavail
            files = [
                SavedFile(save.path, save.progress, size, save.renamed)
                for save, (on, size) in self._files.items()
                if on == device
            ]
            capacity = Capacity(folder, used * room.f_frsize, free * room.f_frsize)
            found.append(DiskReading(device, time.time(), capacity, files))
        self.touching = None
        return found

    def may_have_written(self, disk: DiskReading, count: int) -> bool:
        """Returns False if the growth must be another program's.

        It reads only /proc, and never blocks.
        """
        if disk.capacity.name == SHARED_MEMORY:
            return True  # it is written through mappings, which nothing counts
        name = f"{os.major(disk.device)}:{os.minor(disk.device)}"
        kinds = {mount.kind for mount in cgroups.mounts(self.pids[0]) if mount.device == name}
        # `wchar` also counts sockets, but `write_bytes` misses what bypasses the page cache.
        counter = "wchar" if kinds & {"tmpfs", "fuse", "lustre", "gpfs", "zfs"} else "write_bytes"
        processes = {process for pid in self.pids for process in family(pid)}
        counters = [cgroups.read(f"/proc/{pid}/io") for pid in processes]
        return sum(cgroups.number(each, counter) for each in counters) >= count
