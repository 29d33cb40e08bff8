"""The watchdog's side of the probe's folder: install it, ask, and read what comes back."""

import contextlib
import os
import shutil
import stat
from dataclasses import dataclass, field
from pathlib import Path

from ddpwatch.model import Call, Failure, Group, Look, Thread, decode, encode

MAX_BEAT_BYTES = 16 << 20
_PROBE_SOURCE = Path(__file__).parent.parent / "probe"


@dataclass(frozen=True, slots=True)
class Beat:
    """One report of one probe. RankSample says what most of the fields mean."""

    at: float  # on the machine's monotonic clock
    probe_tid: int = 0
    look: int = 0
    stacks: int = 0
    forked: bool = False
    torch: bool = False
    rank: int | None = None
    world: int | None = None
    place: dict[str, str] = field(default_factory=dict)
    spawn_index: int | None = None
    env_rank: int | None = None
    env_local_rank: int | None = None
    store_port: int | None = None
    steps: int = 0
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
    distributed: bool = False
    timeout_s: float | None = None
    cuda: bool = False
    gpu_uuids: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    threads: tuple[Thread, ...] = ()
    groups: tuple[Group, ...] | None = None
    call: Call | None = None
    failure: Failure | None = None
    position: str | None = None
    ended_s: float | None = None
    exit_code: int | None = None
    error: str | None = None


@dataclass(frozen=True, order=True, slots=True)
class Identity:
    """A process. With its start time, a reused pid is somebody else."""

    started: int
    pid: int

    def __str__(self) -> str:
        return f"{self.pid}-{self.started}"


class Heartbeats:
    def __init__(self, folder: Path) -> None:
        self._folder, self._beats = folder, folder / "beats"
        self._asked = b""
        self._namespace = os.stat("/proc/self/ns/pid").st_ino

    def install(self) -> None:
        """Make the folder ready to stand on PYTHONPATH, with no trace of an earlier attempt."""
        shutil.rmtree(self._beats, ignore_errors=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._beats.mkdir(exist_ok=True)
        self._asked = b""
        if not (self._folder / "sitecustomize.py").exists():
            skipped = shutil.ignore_patterns("sitecustomize.*")
            package = self._folder / "_ddpwatch_probe"
            shutil.copytree(_PROBE_SOURCE, package, ignore=skipped, dirs_exist_ok=True)
            shutil.copy(_PROBE_SOURCE / "sitecustomize.py", self._folder)
        self.ask(Look.STATUS, [], 0, final=False)

    def ask(self, look: Look, ranks: list[Identity], stacks: int, *, final: bool) -> None:
        request = encode(
            {
                "look": look,
                "ranks": [str(rank) for rank in ranks],
                "stacks": stacks,
                "final": final,
                "watcher": os.getpid(),
                "namespace": self._namespace,
            }
        )
        if request != self._asked:
            (self._beats / "request.tmp").write_bytes(request)
            os.replace(self._beats / "request.tmp", self._beats / "request.json")
            self._asked = request

    def senders(self) -> tuple[set[Identity], set[Identity]]:
        """The processes that have reported, and all that have a file here."""
        try:
            names = os.listdir(self._beats)
        except FileNotFoundError:
            self.install()  # somebody cleaned the temporary folder
            names = []
        reported, present = set(), set()
        for name in names:
            stem, _, suffix = name.partition(".")
            pid, _, started = stem.partition("-")
            if pid.isdecimal() and started.isdecimal():
                present.add(Identity(int(started), int(pid)))
                if suffix == "beat":
                    reported.add(Identity(int(started), int(pid)))
        return reported, present

    def _read(self, name: str) -> bytes:
        descriptor = os.open(f"{self._beats}/{name}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            status = os.fstat(descriptor)
            regular = stat.S_ISREG(status.st_mode)
            return os.read(descriptor, min(status.st_size, MAX_BEAT_BYTES)) if regular else b""
        finally:
            os.close(descriptor)

    def read(self, sender: Identity) -> Beat | None:
        try:
            return decode(self._read(f"{sender}.beat"), Beat)
        except (OSError, ValueError):
            return None

    def last_words(self, sender: Identity) -> str | None:
        """What faulthandler wrote; None if the process never set it up."""
        try:
            return self._read(f"{sender}.stack").decode(errors="replace")
        except OSError:
            return None

    def forget(self, sender: Identity) -> None:
        for suffix in ("beat", "stack", "tmp"):
            with contextlib.suppress(OSError):
                os.unlink(f"{self._beats}/{sender}.{suffix}")
