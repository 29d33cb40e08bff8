"""The files through which a probe and the watchdog talk."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
from time import monotonic, sleep
from typing import Callable, Mapping, cast

from . import frames
from .files import real_open
from .protocol import Request

REQUEST = "request.json"
SIDECAR_LOCK = "sidecar.lock"  # beside the probe, if `install-probe` put it there
CLAIMED_BYTE = 0x64647077  # no other program locks just this one
STACK_SIGNAL = signal.SIGRTMIN + 7
_RANK_VARS = (b"RANK=", b"LOCAL_RANK=")
_SAFE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # opening a FIFO would wait for its other end
_job: str | None = None  # a forked child keeps it
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _start_ticks(pid: int | str) -> int:
    with real_open(f"/proc/{pid}/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[19])


def _place() -> str:
    """Names this kernel and PID namespace."""
    with real_open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return f"{file.read().decode().strip()}_{os.stat('/proc/self/ns/pid').st_ino}"


def is_running(full_name: str) -> bool:
    """Says whether another process of that `Mailbox.full_name` is known to be running."""
    place, _, name = full_name.rpartition("_")
    pid, _, started = name.partition("-")
    with contextlib.suppress(OSError, ValueError), real_open(
        f"/proc/{int(pid)}/stat", "rb"
    ) as stat:
        fields = stat.read().rpartition(b")")[2].split()
        is_other = int(pid) != os.getpid() and place == _place()
        return is_other and fields[0] != b"Z" and int(fields[19]) == int(started)
    return False


class Mailbox:
    """Reads the watchdog's request and writes this process's reports, each one atomically.

    Call `send` only under the process's lock. Any thread may call `request`: it replaces the
    request and its version in one assignment, so a stale one is read again by the next call.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._request_path = os.path.join(folder, REQUEST)
        self.namespace = os.stat("/proc/self/ns/pid").st_ino
        self.name = f"{os.getpid()}-{_start_ticks('self')}"
        self.has_sidecar = os.path.lexists(os.path.join(os.path.dirname(folder), SIDECAR_LOCK))
        self._lock_descriptor: int | None = None
        self._latest: tuple[object, Request] = None, {}  # with its file's inode and time
        self._alarm_marked = False

    @property
    def job(self) -> str | None:
        """Under a sidecar, names the topmost Python process of this one's ancestry."""
        return _job if self.has_sidecar else None

    @property
    def full_name(self) -> str:
        with contextlib.suppress(OSError):
            return f"{_place()}_{self.name}"
        return self.name

    def is_helper(self) -> bool:
        """Says whether a Python with a probe started this one, and gave it no rank of its own."""
        parent = os.getppid()
        try:
            started = _start_ticks(parent)
            with real_open(f"/proc/{parent}/environ", "rb") as file:
                theirs = {e for e in file.read().split(b"\0") if e.startswith(_RANK_VARS)}
        except OSError:
            return False
        own = {b"=".join(pair) for pair in os.environb.items()}
        probed = os.path.exists(os.path.join(self._folder, f"{parent}-{started}.stack"))
        return probed and theirs == {entry for entry in own if entry.startswith(_RANK_VARS)}

    def path(self, suffix: str) -> str:
        return f"{self._folder}/{self.name}{suffix}"

    def _create(self, suffix: str) -> int:
        path = self.path(suffix)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            return os.open(path, flags, 0o660)
        except FileExistsError:  # left from before an exec, or a planted symlink
            os.unlink(path)
            return os.open(path, flags, 0o660)

    def request(self) -> Request:
        path = self._request_path
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            status = os.lstat(path)
            version = status.st_ino, status.st_mtime_ns
            if version != self._latest[0]:
                with real_open(path, "rb", opener=lambda p, f: os.open(p, f | _SAFE_FLAGS)) as file:
                    self._latest = version, cast(Request, dict(json.loads(file.read(1 << 20))))
        return self._latest[1]

    def await_request(self, wanted: Callable[[Request], bool], limit_s: float) -> None:
        deadline = monotonic() + limit_s
        while not wanted(self.request()) and monotonic() < deadline:
            sleep(0.02)

    def send(self, message: Mapping[str, object], suffix: str = ".beat") -> None:
        path = self.path("")
        if self.has_sidecar:
            self._hold_lock(path)
        data = _encode(message).encode()
        with real_open(self._create(".tmp"), "wb", buffering=0) as file:
            while data:
                data = data[file.write(data) :]
        os.replace(path + ".tmp", path + suffix)

    def _hold_lock(self, path: str) -> None:
        """Lock a file until exit. The kernel tells a sidecar the holder, which can't be forged."""
        with contextlib.suppress(OSError):  # the script may have closed it, or removed it
            held = None if self._lock_descriptor is None else os.fstat(self._lock_descriptor)
            if held and os.path.samestat(held, os.lstat(path + ".lock")):
                return
        import fcntl

        descriptor = self._create(".tmp")
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, CLAIMED_BYTE)
            os.replace(path + ".tmp", path + ".lock")
        except OSError:
            os.close(descriptor)
            raise
        self._lock_descriptor = descriptor

    def alert(self) -> None:
        """Wakes the watchdog, whose next tick may be a second away. See observe/alerts.py."""
        import _socket  # not `socket`, which gevent patches

        with contextlib.suppress(OSError, KeyError, TypeError):
            address = "\0" + self._latest[1]["alerts"]
            with contextlib.closing(_socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)) as sender:
                sender.sendto(b"", _socket.MSG_DONTWAIT, address)

    def mark_alarm(self) -> None:
        """Leave an empty file to say that this process has set an alarm."""
        if not self._alarm_marked:
            self._alarm_marked = True
            os.close(self._create(".alarm"))

    def open_stack_file(self, fatal_signals: bool) -> int:
        """Have faulthandler write stacks to a file, which needs neither the GIL nor ptrace."""
        descriptor = self._create(".stack")
        if fatal_signals:
            faulthandler.enable(descriptor, all_threads=True)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
        return descriptor

    def disown(self, descriptor: int) -> None:
        """Point the parent's dump file at /dev/null, unless the script reused its descriptor."""
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".stack"):
                with real_open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor, inheritable=False)

    def set_variables(self) -> None:
        """Set what ddpwatch's launcher would. The job is named after its first Python process."""
        global _job
        attempt = self.request().get("attempt")
        _job = frames.text(os.environ.setdefault("DDPWATCH_JOB", self.name))
        os.environ.setdefault("DDPWATCH_ATTEMPT", str(attempt if type(attempt) is int else 0))
        if not os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"):
            os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
