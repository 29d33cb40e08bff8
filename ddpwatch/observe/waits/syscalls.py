"""The system call that a thread is blocked in, from /proc. Reading it needs ptrace permission."""

import platform
from dataclasses import dataclass

from ddpwatch.observe.processes.procfs import read_whole

# Calls that are alike share a name. "io" has a descriptor first; "at" has a folder's, then a path.
_NUMBERS = {
    "x86_64": {
        "read": (0, 19),
        "io": (1, 5, 17, 18, 20, 44, 45, 46, 47, 74, 75, 217),
        "path": (2, 4, 6, 21),
        "at": (257, 262, 269, 332, 437, 439),
        "poll": (7, 271),
        "connect": (42,),
        "accept": (43, 288),
        "wait4": (61,),
        "fcntl": (72,),
        "flock": (73,),
        "futex": (202,),
    },
    "aarch64": {
        "read": (63, 65),
        "io": (61, 64, 66, 67, 68, 80, 82, 83, 206, 207, 211, 212),
        "at": (48, 56, 79, 291, 437, 439),
        "poll": (73,),
        "connect": (203,),
        "accept": (202, 242),
        "wait4": (260,),
        "fcntl": (25,),
        "flock": (32,),
        "futex": (98,),
    },
}
_FUTEX_WAITS = (0, 9)
_FUTEX_OPERATION = 0x7F
_FUTEX_PRIVATE = 0x80
_WAITS_FOR_LOCK = (7, 38)  # F_SETLKW, F_OFD_SETLKW


@dataclass(frozen=True, slots=True)
class Syscall:
    name: str
    arguments: tuple[int, ...]
    address: int  # of the instruction that made the call

    def signed(self, index: int) -> int:
        """Returns an argument whose C type is int."""
        return (self.arguments[index] + (1 << 31)) % (1 << 32) - (1 << 31)

    @property
    def is_untimed_futex(self) -> bool:
        waits = self.name == "futex" and self.arguments[1] & _FUTEX_OPERATION in _FUTEX_WAITS
        return waits and not self.arguments[3]

    @property
    def is_private_lock(self) -> bool:
        """Only a thread of the same process, or a signal, can end this wait."""
        return self.is_untimed_futex and bool(self.arguments[1] & _FUTEX_PRIVATE)

    @property
    def locks_file(self) -> bool:
        return self.name == "flock" or (self.name == "fcntl" and self.signed(1) in _WAITS_FOR_LOCK)


def parse(line: str, machine: str = platform.machine()) -> Syscall | None:
    """Returns None if the thread runs, or is in a call that tells us nothing."""
    try:
        number, *arguments, _stack, address = (int(word, 0) for word in line.split())
    except ValueError:
        return None
    names = (name for name, numbers in _NUMBERS.get(machine, {}).items() if number in numbers)
    name = next(names, None)
    return Syscall(name, tuple(arguments), address) if name and len(arguments) == 6 else None


def of_thread(pid: int, tid: int) -> Syscall | None:
    return parse(read_whole(f"{pid}/task/{tid}/syscall"))


def memory(pid: int, address: int, size: int) -> bytes:
    """Returns what an argument points at. It may block, if the process faults on a dead mount."""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
            file.seek(address)
            return file.read(size)
    except (OSError, OverflowError, ValueError):
        return b""


def library(pid: int, address: int) -> str:
    """Returns the file whose code is at that address."""
    for line in read_whole(f"{pid}/maps").splitlines():
        span, *_, path = line.split(maxsplit=5)
        start, _, end = span.partition("-")
        if int(start, 16) <= address < int(end, 16):
            return path
    return ""
