"""What the state of the file and its disk, at the moment of failure, adds to an error."""

from dataclasses import replace

from ddpwatch import masking, text
from ddpwatch.diagnose.errors import host
from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause
from ddpwatch.model.failures import FailedFile

FULL_BYTES = 1 << 20  # a write that fails can leave a few blocks free


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return text.count(count, "byte")


def name(file: FailedFile) -> str:
    return shown(file.path)


def shown(path: str) -> str:
    path = text.printable(masking.redact(path))
    return path if len(path) <= 200 else f"…{path[-199:]}"


def _refused_write(kind: ErrorPattern, file: FailedFile) -> ErrorPattern:
    limit = file.size_limit_bytes
    path = name(file)
    if limit is not None and (kind is host.FILE_TOO_LARGE or (file.size_bytes or 0) >= limit):
        advice = (
            f"{path} reached this process's limit of {_size(limit)} for a file, which acts as a"
            " disk quota. Raise `ulimit -f`, or save in shards."
        )
        return replace(host.FILE_TOO_LARGE, advice=advice)
    if file.free_bytes is not None and file.free_bytes < FULL_BYTES:
        if file.path.startswith("/dev/shm/"):
            return host.SHARED_MEMORY
        advice = (
            f"the disk that holds {path} is full, with {_size(file.free_bytes)} left. Free some"
            " space, keep fewer checkpoints, or write elsewhere."
        )
        return replace(host.DISK_FULL, advice=advice)
    if file.free_inodes == 0:
        advice = f"the disk that holds {path} is out of inodes. Delete files, or write elsewhere."
        return replace(host.DISK_FULL, advice=advice)
    room = "" if file.free_bytes is None else f", on a disk with {_size(file.free_bytes)} free now"
    return replace(kind, advice=f"{kind.advice} The file is {path}{room}.")


def _damaged(kind: ErrorPattern, file: FailedFile) -> ErrorPattern:
    size = "" if file.size_bytes is None else f" ({_size(file.size_bytes)})"
    advice = kind.advice.replace("the file", name(file) + size, 1)
    if advice == kind.advice:
        advice = f"{name(file)}: {advice}"
    if file.changed_since_start:
        advice += " If another rank was still writing it, put a barrier before the load."
    return replace(kind, advice=advice)


def refine(kind: ErrorPattern, file: FailedFile) -> ErrorPattern:
    if kind.cause in (Cause.DISK_FULL, Cause.WRITE_FAILED):
        return _refused_write(kind, file)
    if kind.cause == Cause.CHECKPOINT_DAMAGED:
        return _damaged(kind, file)
    if kind.cause in (Cause.FILE_SYSTEM, Cause.FILE_PERMISSION, Cause.CHECKPOINT_REFUSED):
        return replace(kind, advice=f"{kind.advice} The file is {name(file)}.")
    return kind
