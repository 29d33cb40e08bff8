"""The probe's folder when a sidecar shares it with a trainer. Its contents are untrusted."""

import contextlib
import fcntl
import importlib.util
import os
import shutil
import stat
import struct
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ddpwatch import attempt
from ddpwatch.model import DetailLevel, UsageError, decode
from ddpwatch.observe.heartbeats import REQUEST, Heartbeats, ProcessId, copy_probe
from ddpwatch.probe.protocol import Request

if TYPE_CHECKING:
    from typing_extensions import Unpack
from ddpwatch.observe.processes import procfs

# These two must match the probe's constants.
SIDECAR_LOCK = "sidecar.lock"
CLAIMED_BYTE = 0x64647077
GPU_PACKAGE = "_ddpwatch_gpus"
_FLOCK = struct.Struct("hhqqi4x")


def _make_heartbeat_folder(folder: Path) -> None:
    """Makes it with the owner and mode of `folder`.

    Whoever can write there can already run code in the trainer.
    """
    beats = folder / "beats"
    outer = folder.stat()
    if beats.is_symlink() or not beats.is_dir():
        beats.unlink(missing_ok=True)
        beats.mkdir()
        with contextlib.suppress(PermissionError):
            os.chown(beats, outer.st_uid, outer.st_gid, follow_symlinks=False)
        beats.chmod(stat.S_IMODE(outer.st_mode))


def _copy_sampler(folder: Path) -> None:
    """Copies pynvml too, which is one file, so that the trainer's image need not have it."""
    shutil.copytree(Path(__file__).parents[1] / "observe/gpu/sampler", folder / "sampler")
    library = importlib.util.find_spec("pynvml")
    if library and library.origin:
        shutil.copy(library.origin, folder / "pynvml.py")


def install(folder: Path) -> None:
    """Each file is replaced whole, so a running trainer is not disturbed. Raises OSError."""
    folder.mkdir(parents=True, exist_ok=True)
    _make_heartbeat_folder(folder)
    with tempfile.TemporaryDirectory(prefix=".install-", dir=folder) as scratch:
        draft = Path(scratch)
        copy_probe(draft, bytecode=False)
        _copy_sampler(draft / GPU_PACKAGE)
        files = sorted(draft.glob("*/**/*.py"))
        for package in sorted({folder / file.parent.relative_to(draft) for file in files}):
            if package.is_symlink():
                package.unlink()
            package.mkdir(exist_ok=True)
            package.chmod(0o755)
            shutil.rmtree(package / "__pycache__", ignore_errors=True)
        if not (folder / SIDECAR_LOCK).is_file():  # a running sidecar holds it
            (draft / SIDECAR_LOCK).touch()
            files.append(draft / SIDECAR_LOCK)
        for file in (*files, draft / "sitecustomize.py"):
            file.chmod(0o644)
            file.replace(folder / file.relative_to(draft))


@dataclass(frozen=True, slots=True)
class SidecarState:
    """What a restarted sidecar recovers from the request file that the previous one wrote."""

    attempt: int = 0
    launchers: tuple[str, ...] = ()
    ending: bool = False


@dataclass(frozen=True, slots=True)
class Claim:
    """Proof, from a file lock that it holds, that a live process runs this folder's probe."""

    descriptor: int | None  # of its lock file; kept open if only the lock shows it is alive
    seen: bool  # it is in our PID namespace

    @property
    def direct(self) -> bool:
        """Says whether we can read its /proc files and signal it."""
        return self.descriptor is None


def _lock_holder(descriptor: int) -> int | None:
    """Returns the pid that holds a probe's lock, or 0 if it is outside our PID namespace."""
    query = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, CLAIMED_BYTE, 1, 0)
    kind, _, start, length, pid = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, query))
    held = (kind, start, length) == (fcntl.F_WRLCK, CLAIMED_BYTE, 1)
    return int(pid) if held and pid >= 0 else None


def runs_here(process: ProcessId) -> bool:
    found = procfs.stat(process.pid)
    return found is not None and found.started == process.started and found.exit_code is None


def _may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


class ProbeDir(Heartbeats):
    """The heartbeat folder that a sidecar shares with a trainer, used on the loop's thread.

    A lock keeps out a second sidecar, and only senders that Trainer has admitted count as ranks.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.admitted: set[ProcessId] = set()  # the senders that belong to the trainer
        self.claims: dict[ProcessId, Claim] = {}
        self.denied = False  # some sender's files are another user's
        self._reported: set[ProcessId] = set()
        self._present: set[ProcessId] = set()
        self._lock(folder)
        try:
            memory = decode(self.read_file(REQUEST, 1 << 20), SidecarState)
        except (OSError, ValueError):
            memory = SidecarState()
        memory = memory if 0 <= memory.attempt < 1 << 30 else SidecarState()
        # A pod that replaces another has a new folder, and is told how many came before it.
        self.memory = replace(memory, attempt=max(memory.attempt, attempt()))
        self._request["attempt"] = self.memory.attempt
        self._request["launchers"] = self.memory.launchers
        self._request["ending"] = self.memory.ending
        try:
            _make_heartbeat_folder(folder)
            self.ask(DetailLevel.STATUS, [], 0, final=False)
        except OSError as error:
            raise UsageError(
                f"can't write to {str(self._beats)!r} ({error.strerror}); mount it read-write, and"
                " run the sidecar as the trainer's user"
            ) from None

    def _lock(self, folder: Path) -> None:
        try:
            lock = os.open(folder / SIDECAR_LOCK, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another sidecar is watching {str(folder)!r}; give each trainer its own folder"
            ) from None
        except OSError as error:
            raise UsageError(
                f"there is no probe in {str(folder)!r} ({error.strerror}); run `ddpwatch"
                " install-probe DIR` first, on a volume that the trainer shares"
            ) from None

    @property
    def snapshots(self) -> Path:
        return self._beats / "snapshots"

    def install(self) -> None:
        """The trainer may be running already, so nothing is cleared."""
        with contextlib.suppress(OSError):
            _make_heartbeat_folder(self._folder)

    def make_room(self) -> bool:
        """A full folder can't be moved, since it is the only one that the trainer shares."""
        return False

    def tell(self, **changes: "Unpack[Request]") -> None:
        try:
            super().tell(**changes)
        except OSError as error:  # each tick tries again
            self.trouble = f"can't write to {self._beats} ({error.strerror})"

    def scan(self) -> tuple[set[ProcessId], set[ProcessId]]:
        """Lists the folder. Returns the unadmitted senders: those with a heartbeat, and all."""
        self.install()
        try:
            self._reported, self._present = super().senders()
        except OSError:
            self._reported = set()
            self._present = set()
        return self._reported - self.admitted, self._present - self.admitted

    def senders(self) -> tuple[set[ProcessId], set[ProcessId]]:
        return self._reported & self.admitted, self._present & self.admitted

    def claim(self, sender: ProcessId) -> Claim | None:
        if sender not in self.claims:
            try:
                descriptor = self.open(f"{sender}.lock")
            except (OSError, ValueError) as error:
                self.denied = self.denied or isinstance(error, PermissionError)
                return None
            pid = _lock_holder(descriptor)
            seen = pid == sender.pid and runs_here(sender)
            direct = seen and _may_signal(sender.pid)
            if pid is None or direct:
                os.close(descriptor)
            if pid is None:
                return None
            self.claims[sender] = Claim(None if direct else descriptor, seen)
        return self.claims[sender]

    def alive(self, sender: ProcessId) -> bool:
        claim = self.claims.get(sender)
        if claim is None:
            return False
        if claim.descriptor is not None:
            return _lock_holder(claim.descriptor) is not None
        return runs_here(sender)

    def discard(self, pattern: str) -> None:
        for path in self._beats.glob(pattern):
            with contextlib.suppress(OSError):
                path.unlink()

    def relayed(self, proxy: ProcessId) -> bytes:
        return self.read_file(f"{proxy}.proc")

    def forget(self, sender: ProcessId) -> None:
        super().forget(sender)
        self.admitted.discard(sender)
        claim = self.claims.pop(sender, None)
        if claim and claim.descriptor is not None:
            os.close(claim.descriptor)
