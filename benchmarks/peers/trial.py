"""One job under one launcher, and what can be read of it from outside."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from .launchers import Launcher

ROOT, WORKLOAD = Path(__file__).parents[2], Path(__file__).with_name("workload.py")
PATIENCE_S = 180
MB = 1e6


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Stage:
    """What all trials share."""

    folder: Path
    backend: str  # of torch.compile


class Trial:
    def __init__(
        self,
        stage: Stage,
        launcher: Launcher,
        attempts: list,
        ranks: int = 2,
        script: Path = WORKLOAD,
        static: bool = False,
        variables: dict[str, str] | None = None,
        **more: object,
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=stage.folder))
        self._name, self._size = launcher.name, ranks
        self.ranks: dict[int, psutil.Process] = {}
        self._marks: queue.SimpleQueue = queue.SimpleQueue()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        plan = {"attempts": attempts, "heartbeats": launcher.heartbeats, "backend": stage.backend}
        command = [
            *launcher.command,
            *(f"--nproc-per-node={ranks}", "--max-restarts=1", "--local-addr=127.0.0.1"),
            f"--rdzv-backend={'static' if static else 'c10d'}",
            f"--rdzv-endpoint=127.0.0.1:{port}",
            *(str(script), json.dumps(plan | more)),
        ]
        # An installed package has its bytecode, so a checkout gets to keep its own.
        dropped = ("DDPWATCH_", "PET_", "PYTHONDONTWRITEBYTECODE")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(dropped)},
            "PYTHONPATH": str(ROOT),
            "TMPDIR": str(stage.folder),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            **(variables or {}),
        }
        self.began = time.time()
        with (self.folder / "stderr").open("wb") as errors:
            self._launcher = psutil.Popen(
                command,
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_: object) -> None:
        processes = self._processes()
        # The launcher first, or it would restart ranks. ddpwatch's guardian is left to clean up.
        guardians = [p for p in processes if _is_guardian(p)]
        for process in processes:
            if process not in guardians:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._launcher.wait()
        self.wait_until(lambda: not any(map(alive, processes)), launcher_needed=False)

    def _read(self) -> None:
        with self._launcher.stdout as lines:
            for line in lines:
                if line.startswith(b'{"mark"'):
                    self._marks.put(json.loads(line))
        self._marks.put(None)

    def _failed(self, what: str) -> Failed:
        errors = (self.folder / "stderr").read_text(errors="replace")
        return Failed(f"under {self._name}, {what}:\n{errors[-3000:]}")

    def reach(self, name: str | int | None) -> dict:
        """The next mark of that name, or of any."""
        with contextlib.suppress(queue.Empty):
            while mark := self._marks.get(timeout=PATIENCE_S):
                if "pid" in mark:
                    self.ranks[mark["rank"]] = psutil.Process(mark["pid"])
                if name in (None, mark["mark"]):
                    return mark
        raise self._failed(f"the job never reached {name!r}")

    def first_step(self) -> float:
        """When the last rank had taken it."""
        return max(self.reach("first step")["at"] for _ in range(self._size))

    def wait_until(self, condition, *, launcher_needed: bool = True, period_s: float = 0.02):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            over = launcher_needed and self._launcher.poll() is not None
            if result := condition():
                return result
            if over or time.monotonic() > deadline:
                raise self._failed("what the benchmark waited for never happened")
            time.sleep(period_s)

    def event(self, name: str) -> dict:
        def find() -> dict | None:
            texts = (path.read_text() for path in self.folder.rglob("events*.jsonl"))
            events = (json.loads(line) for text in texts for line in text.split("\n")[:-1])
            return next((event for event in events if event["event"] == name), None)

        return self.wait_until(find, period_s=0.2)

    def kill_a_rank(self) -> float:
        """Seconds from SIGKILL to the next attempt's first step."""
        (self.folder / "killed").touch()
        killed = time.time()
        self.ranks[self._size - 1].kill()
        return self.first_step() - killed

    def _processes(self) -> list[psutil.Process]:
        try:
            return [self._launcher, *self._launcher.children(recursive=True)]
        except psutil.Error:
            return []

    def _others(self) -> list[psutil.Process]:
        pids = {rank.pid for rank in self.ranks.values()}
        return [p for p in self._processes() if p.pid not in pids and alive(p)]

    def overhead(self, thread_name: str) -> tuple[float, float]:
        """The time, and the CPU seconds of all but the ranks, and of their threads of that name."""
        used_s = 0.0
        for process in self._others():
            with contextlib.suppress(OSError):
                used_s += time.clock_gettime(~process.pid << 3 | 2)  # the kernel's id of its clock
        for rank in self.ranks.values():
            for task in Path(f"/proc/{rank.pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    if thread_name in (task / "comm").read_text():
                        used_s += int((task / "schedstat").read_text().split()[0]) / 1e9
        return time.monotonic(), used_s

    def memory(self) -> tuple[float, float]:
        """Proportional set size in MB: of all processes but the ranks, and of the mean rank."""
        node, ranks = (
            sum(process.memory_full_info().pss for process in processes) / MB
            for processes in (self._others(), self.ranks.values())
        )
        return node, ranks / len(self.ranks)


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _is_guardian(process: psutil.Process) -> bool:
    try:
        return any(word.endswith("guardian.py") for word in process.cmdline())
    except psutil.Error:
        return False
