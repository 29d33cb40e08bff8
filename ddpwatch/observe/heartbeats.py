"""The watchdog's side of the probe's folder: install it, ask, and read what comes back."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ddpwatch.background import write_atomically
from ddpwatch.model import (
    Awaited,
    Call,
    CheckpointUse,
    DetailLevel,
    Failure,
    Group,
    InitArgs,
    RescueReport,
    Thread,
    WeightReport,
    decode,
    encode,
)
from ddpwatch.model.calls import CallHistory
from ddpwatch.model.waste import WasteReport
from ddpwatch.observe.alerts import Alerts
from ddpwatch.probe.protocol import VERSION, Request

if TYPE_CHECKING:
    from typing_extensions import Unpack
from ddpwatch.observe.processes import procfs

PACKAGE = "_ddpwatch_probe"
REQUEST = "request.json"
MAX_BEAT_BYTES = 8 << 20
MIN_FREE_BYTES = 1 << 20
SPARE_FREE_BYTES = 16 << 20
MAX_FILES = 20_000
MAX_RANKS = 1 << 20
_NAME = re.compile(r"([1-9][0-9]{0,6})-([1-9][0-9]{0,17}|0)")
_PROBE_SOURCE = Path(__file__).parent.parent / "probe"


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """One report of one probe. RankSample says what most of the fields mean."""

    at: float  # on the machine's monotonic clock
    steady: bool = False  # it moves as usual, so the next report may take a second
    progress_at: float | None = None  # when the probe last saw a counter move
    counted_at: float | None = None  # when `steps` or `heartbeats` last went up
    format: int = VERSION  # of the protocol that the probe speaks
    parent: int = 0
    job: str | None = None  # under a sidecar, the topmost Python process of its ancestry
    probe_tid: int = 0
    look: int = 0  # the DetailLevel of this report
    stacks: int = 0  # the number of the capture request that it answers
    forked: bool = False
    torch: bool = False
    rank: int | None = None
    world: int | None = None
    store: str = ""
    joining: str = ""  # equal in processes that wait at one store for their first group
    unread: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()  # from the hooks that this torch has no place for
    threads_cut: bool = False
    libraries_children: tuple[int, ...] = ()  # with their descendants, these are not the script's
    fork_server: int | None = None
    alarm: bool = False
    in_loop: bool = False
    exit_handler: bool = False
    has_more_to_do: bool = False
    place: dict[str, str] = field(default_factory=dict)
    spawn_index: int | None = None
    env_rank: int | None = None
    env_local_rank: int | None = None
    task: int | None = None  # its number among those of srun or mpirun
    joined_ray: bool = False  # it drives a job on a Ray cluster that it did not start
    store_port: int | None = None
    steps: int = 0
    stepped_at: float | None = None  # on the clock of `at`; compiled steps don't set it
    last_step_s: float = 0.0
    loop: int = 0  # changes when another training loop takes the steps
    heartbeats: int = 0
    collectives: int | None = None
    last_collective: int | None = None
    modules: int = 0
    samples: int = 0
    wait_samples: int = 0
    loader_samples: int = 0
    waiting_s: float | None = None
    still_s: float = 0.0
    paused: bool = False
    held: bool = False  # for a GPU to cool
    distributed: bool = False
    timeout_s: float | None = None
    cuda: bool = False
    gpu_uuids: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    threads: tuple[Thread, ...] = ()
    groups: tuple[Group, ...] | None = None
    call: Call | None = None
    init: InitArgs | None = None
    awaited: Awaited | None = None
    failure: Failure | None = None
    position: str | None = None
    ended_s: float | None = None
    saves: tuple[CheckpointUse, ...] = ()
    loads: tuple[CheckpointUse, ...] = ()
    restored: bool = False  # its optimizer had taken steps before this process's first
    about_to_save: bool = False  # for the first time since a restart
    rescue: RescueReport | None = None
    weights: WeightReport | None = None
    waste: WasteReport | None = None
    history: CallHistory | None = None
    exit_code: int | None = None
    error: str | None = None


@dataclass(frozen=True, order=True, slots=True)
class ProcessId:
    """A pid and its start time, which tells processes apart when a pid is reused."""

    started: int
    pid: int

    def __str__(self) -> str:
        return f"{self.pid}-{self.started}"

    @staticmethod
    def parse(name: str | None) -> "ProcessId | None":
        match = _NAME.fullmatch(name or "")
        return ProcessId(int(match[2]), int(match[1])) if match else None


def copy_probe(folder: Path, *, bytecode: bool = True) -> None:
    """Make `folder` ready to stand on PYTHONPATH."""
    skipped = shutil.ignore_patterns("sitecustomize.*", *(["__pycache__"] if not bytecode else []))
    shutil.copytree(_PROBE_SOURCE, folder / PACKAGE, ignore=skipped, dirs_exist_ok=True)
    shutil.copy(_PROBE_SOURCE / "sitecustomize.py", folder)


def _free_bytes(folder: Path | str) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0


def validate_spans(spans: Sequence[tuple[int, int, int]]) -> None:
    """Rejects groups whose members could exhaust our memory."""
    if not all(0 <= n <= MAX_RANKS for span in spans for n in span) or not all(s[2] for s in spans):
        raise ValueError("a rank is out of range")
    if sum(len(range(*span)) for span in spans) > 8 * MAX_RANKS:
        raise ValueError("its groups are too large")


def _validate(beat: Heartbeat) -> None:
    """Rejects impossible numbers, which could exhaust our memory or corrupt the ages we compute."""
    spans = [span for group in beat.groups or () for span in group.spans]
    spans += beat.call.spans if beat.call else ()
    spans += [s for f in beat.weights.fingerprints for s in f.members] if beat.weights else ()
    spans += beat.waste.batches.members if beat.waste and beat.waste.batches else ()
    spans += [s for group in beat.history.groups for s in group.spans] if beat.history else ()
    validate_spans(spans)
    ranks = [beat.rank, beat.world, beat.env_rank, beat.env_local_rank, beat.spawn_index]
    ranks.append(beat.task)
    ranks += (beat.init.rank, beat.init.size) if beat.init else ()
    if not all(0 <= (number or 0) <= MAX_RANKS for number in ranks):
        raise ValueError("a rank is out of range")
    if not all(abs(n) < 1 << 62 for n in (beat.steps, beat.samples, beat.collectives or 0)):
        raise ValueError("a counter is out of range")
    if beat.at > time.monotonic() + 1:
        raise ValueError("it is dated in the future")


class Heartbeats:
    """The folder shared with the probes: the loop writes one request, and reads their reports.

    Reads are bounded and accept only plain files, since the job can write anything there.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._beats = folder / "beats"
        self.alerts = Alerts()
        self._request: Request = {
            "alerts": self.alerts.name,
            "watcher": os.getpid(),
            "namespace": os.stat("/proc/self/ns/pid").st_ino,
        }
        self._written: tuple[bytes, int, int] | None = None
        self.proc = procfs.LOCAL  # the /proc of the probes' PID namespace
        self.trouble: str | None = None  # what has kept a rank from being read

    @property
    def reports(self) -> Path:
        return self._beats

    @property
    def snapshots(self) -> Path:
        """Returns where the ranks keep their snapshots, which outlive an attempt."""
        return self._folder / "snapshots"

    def install(self) -> None:
        """Make the folder ready to stand on PYTHONPATH, with no trace of an earlier attempt."""
        if self._beats.is_symlink():
            shutil.rmtree(self._beats.resolve(), ignore_errors=True)
            self._beats.unlink()
        shutil.rmtree(self._beats, ignore_errors=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._beats.mkdir(exist_ok=True)
        self.make_room()
        if not (self._folder / "sitecustomize.py").exists():
            copy_probe(self._folder)
        self.ask(DetailLevel.STATUS, [], 0, final=False)

    def ask(
        self,
        level: DetailLevel,
        ranks: list[ProcessId],
        stacks: int,
        *,
        final: bool,
        usual_s: float = 0.0,
    ) -> None:
        """A rank reports only once a second for as long as it progresses every `usual_s`."""
        names = [str(rank) for rank in ranks]
        try:
            self.tell(look=level, ranks=names, stacks=stacks, final=final, usual_s=usual_s)
        except FileNotFoundError:
            pass  # somebody is cleaning the temporary folder; `senders` makes it again
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if self.make_room():
                self.tell()

    def make_room(self) -> bool:
        """If its file system is nearly full, move the reports to another, behind a link."""
        if _free_bytes(self._beats) >= MIN_FREE_BYTES or self._beats.is_symlink():
            return False
        folders = filter(None, (os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"))
        for folder in (folder for folder in folders if _free_bytes(folder) > SPARE_FREE_BYTES):
            with contextlib.suppress(OSError):
                spare = tempfile.mkdtemp(prefix="ddpwatch-", dir=folder)
                old = self._beats.rename(tempfile.mkdtemp(dir=self._folder))
                self._beats.symlink_to(spare)
                for path in (*old.glob("*.beat"), *old.glob(REQUEST)):
                    shutil.copy(path, spare)
                return True
        return False

    def tell(self, **changes: "Unpack[Request]") -> None:
        """Update the request that every probe reads, and rewrite it if it was tampered with."""
        self._request.update(changes)
        request = encode(self._request)
        path = f"{self._beats}/{REQUEST}"
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            if self._written == (request, status.st_ino, status.st_mtime_ns):
                return
            if stat.S_ISDIR(status.st_mode):
                shutil.rmtree(path)
        status = write_atomically(Path(path), [request], shared=True)
        self._written = request, status.st_ino, status.st_mtime_ns

    def is_full(self) -> bool:
        """Says whether a probe's report may have failed for want of room."""
        return _free_bytes(self._beats) < 64 << 10

    def full(self) -> str | None:
        """Returns the folder, for a warning, if it is full."""
        return str(self._folder) if self.is_full() else None

    def senders(self) -> tuple[set[ProcessId], set[ProcessId]]:
        """Returns the processes that have reported, and all that have a file here."""
        try:
            with os.scandir(self._beats) as entries:
                names = [entry.name for entry in itertools.islice(entries, MAX_FILES)]
        except FileNotFoundError:
            with contextlib.suppress(FileNotFoundError):  # they may still be at it
                self.install()  # somebody has cleaned the temporary folder
            names = []
        reported = set()
        present = set()
        for name in names:
            stem, _, suffix = name.partition(".")
            if sender := ProcessId.parse(stem):
                present.add(sender)
                if suffix == "beat":
                    reported.add(sender)
        return reported, present

    def open(self, name: str) -> int:
        """Returns a plain file, for reading; ValueError for anything else."""
        path = f"{self._beats}/{name}"
        if stat.S_ISREG(os.lstat(path).st_mode):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and status.st_nlink <= 1:
                return descriptor
            os.close(descriptor)
        raise ValueError("it is not a plain file")

    def connect(self, client: socket.socket, name: str) -> None:
        """Connects to a rank's Unix socket, but not through a link, which could lead to any."""
        descriptor = os.open(f"{self._beats}/{name}", os.O_PATH | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISSOCK(status.st_mode) or status.st_nlink > 1:
                raise ValueError("it is not a socket")
            client.connect(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)

    def read_file(self, name: str, limit: int = MAX_BEAT_BYTES) -> bytes:
        descriptor = self.open(name)
        try:
            if (size := os.fstat(descriptor).st_size) > limit:
                raise ValueError(f"it is larger than {limit >> 20} MB")
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)

    def load(self, sender: ProcessId) -> Heartbeat:
        """Raises OSError if there is no report, and ValueError if it is corrupt."""
        beat = decode(self.read_file(f"{sender}.beat"), Heartbeat)
        _validate(beat)
        return beat

    def read(self, sender: ProcessId) -> Heartbeat | None:
        try:
            return self.load(sender)
        except (OSError, ValueError):
            return None

    def faulthandler_dump(self, sender: ProcessId) -> str | None:
        """Says what faulthandler wrote; None if the process never set it up."""
        try:
            return self.read_file(f"{sender}.stack", 2 << 20).decode(errors="replace")
        except (OSError, ValueError):
            return None

    def has_alarm(self, sender: ProcessId) -> bool:
        """Says whether a forked process has ever set an alarm, or may have failed to say so."""
        return os.path.lexists(f"{self._beats}/{sender}.alarm") or self.is_full()

    def forget(self, sender: ProcessId) -> None:
        for suffix in ("beat", "stack", "tmp", "lock", "proc", "alarm", "socket", "groups"):
            with contextlib.suppress(OSError):
                os.unlink(f"{self._beats}/{sender}.{suffix}")
