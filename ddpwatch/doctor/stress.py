"""Runs the stress workload under ddpwatch, one stage at a time, and judges each."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ddpwatch.doctor.checks import Check, CheckStatus, judge_gpu, ok, problem
from ddpwatch.doctor.machine import error_line
from ddpwatch.model import Action, GpuSample, UsageError
from ddpwatch.observe.gpu.monitor import GpuMonitor
from ddpwatch.report.incidents import incident_file
from ddpwatch.settings import Settings
from ddpwatch.text import count, duration

# The workload has no long pauses, so its timeouts can be shorter than the defaults.
HANG_TIMEOUT_S = 60.0
MAX_STALL_S = 600.0
CPU_RANKS = 2
STOP_DEADLINE_S = 20.0


@dataclass(frozen=True)
class StressStage:
    name: str
    devices: tuple[int, ...]  # CUDA's numbers; none for the CPU
    seconds: float


@dataclass(frozen=True)
class Peak:
    index: int
    uuid: str | None
    temperature_c: int


@dataclass(frozen=True)
class Result:
    name: str
    backend: str
    exit_code: int
    seconds: float
    rounds: int
    peaks: tuple[Peak, ...]
    folder: str


def plan(gpus: int, seconds: float) -> list[StressStage]:
    if gpus == 0:
        return [StressStage("CPU and gloo (torch has no GPU)", (), seconds)]
    if gpus == 1:
        return [StressStage("cuda:0", (0,), seconds)]
    # Heat and power faults need time with every card loaded, so that stage gets half.
    alone = [StressStage(f"cuda:{i} alone", (i,), seconds / 2 / gpus) for i in range(gpus)]
    return [*alone, StressStage(f"all {gpus} GPUs together", tuple(range(gpus)), seconds / 2)]


class GpuReadings:
    """The worst that each GPU showed during a stage."""

    def __init__(self) -> None:
        self._peaks: dict[int, Peak] = {}
        self._worst: dict[int, Check] = {}

    def add(self, gpus: Sequence[GpuSample]) -> None:
        for gpu in gpus:
            peak = self._peaks.get(gpu.index)
            degrees = gpu.temperature_c
            if degrees is not None and (peak is None or degrees > peak.temperature_c):
                self._peaks[gpu.index] = Peak(gpu.index, gpu.uuid, degrees)
            check = judge_gpu(gpu)
            worst = self._worst.get(gpu.index)
            had_problem = worst and worst.status is CheckStatus.PROBLEM
            if check.status is not CheckStatus.OK and not had_problem:
                self._worst[gpu.index] = check

    @property
    def peaks(self) -> tuple[Peak, ...]:
        return tuple(peak for _, peak in sorted(self._peaks.items()))

    def findings(self, stage: StressStage) -> Iterator[Check]:
        for _, check in sorted(self._worst.items()):
            detail = f"{stage.name}: {check.name}: {check.detail}"
            yield Check("stress", check.status, detail, check.advice)

    def __str__(self) -> str:
        shown = ", ".join(f"GPU {peak.index} {peak.temperature_c} °C" for peak in self.peaks)
        return shown and f"peak: {shown}"


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def _start(stage: StressStage, folder: Path, settings: Settings) -> subprocess.Popen[bytes]:
    command = [
        *(sys.executable, "-m", "ddpwatch", f"--dir={folder}"),
        *("--on-hang=kill", "--on-overheat=kill", "--log-format=console"),
        f"--hang-timeout={settings.hang_timeout_s or HANG_TIMEOUT_S:f}",
        f"--max-stall={settings.max_stall_s or MAX_STALL_S:f}",
        *("torchrun", f"--nproc-per-node={len(stage.devices) or CPU_RANKS}"),
        *("--master-addr=127.0.0.1", f"--master-port={_free_port()}"),
        *("-m", "ddpwatch.doctor.workload", str(stage.seconds), str(folder / "progress.txt")),
        *map(str, stage.devices),
    ]
    # These, or a ddpwatch.toml, would give the test a real job's rendezvous, alerts and rescue.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PET_", "DDPWATCH_"))}
    environment.update(DDPWATCH_CONFIG="off", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with (folder / "output.txt").open("wb") as output:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )


def _stop(watchdog: subprocess.Popen[bytes]) -> None:
    """SIGTERM makes the watchdog stop its ranks. Whatever outlives the deadline is killed."""
    if watchdog.poll() is not None:
        return
    descendants = psutil.Process(watchdog.pid).children(recursive=True)
    watchdog.terminate()
    with suppress(subprocess.TimeoutExpired):
        watchdog.wait(STOP_DEADLINE_S)
    watchdog.kill()
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(descendants, timeout=2)


def _follow(
    watchdog: subprocess.Popen[bytes], progress: Path, show: Callable[[float], None]
) -> tuple[float, int]:
    """Shows how far the stage is, until it ends. Returns its seconds and rounds."""
    seconds = 0.0
    rounds = 0
    running = True
    with progress.open("a+") as lines:
        lines.seek(0)
        while running:
            with suppress(subprocess.TimeoutExpired):
                watchdog.wait(0.25)
                running = False
            for line in lines.readlines():
                with suppress(ValueError):
                    seconds = float(line)
                    rounds = rounds + 1
            show(seconds)
    return seconds, rounds


def judge_stage(result: Result, readings: GpuReadings) -> Check:
    peaks = f"; {readings}" if result.peaks else ""
    if result.exit_code == 0:
        done = f"{count(result.rounds, 'round')} in {duration(result.seconds)}"
        return ok("stress", f"{result.name}: {done}{peaks}")
    folder = Path(result.folder)
    why = error_line((folder / "output.txt").read_text(errors="replace"))
    for path in folder.rglob("incident.json"):
        with suppress(OSError, ValueError):
            incident = incident_file.load(path)
            if incident.action is not Action.REPORT:
                why = f"{incident.verdict.tier}: {incident.verdict.summary}"
    detail = f"{result.name} failed with exit code {result.exit_code}: {why}{peaks}"
    return problem("stress", detail, f"The evidence is in {folder}")


def _new_folder(settings: Settings) -> Path:
    try:
        settings.dir.mkdir(parents=True, exist_ok=True)
        prefix = time.strftime("stress-%Y%m%d-%H%M-")
        return Path(tempfile.mkdtemp(prefix=prefix, dir=settings.dir)).absolute()
    except OSError as error:
        message = f"can't write in {settings.dir} ({error.strerror}); name a folder with --dir"
        raise UsageError(message) from None


def run_stage(
    stage: StressStage, settings: Settings, monitor: GpuMonitor, console: Console
) -> tuple[Result, list[Check]]:
    folder = _new_folder(settings)
    readings = GpuReadings()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task(stage.name, total=stage.seconds, note="")

        def show(seconds: float) -> None:
            readings.add(monitor.poll())
            bar.update(task, completed=seconds, note=str(readings) if seconds else "starting")

        watchdog = _start(stage, folder, settings)
        try:
            seconds, rounds = _follow(watchdog, folder / "progress.txt", show)
        finally:
            _stop(watchdog)
    backend = "nccl" if stage.devices else "gloo"
    code = watchdog.returncode
    result = Result(stage.name, backend, code, seconds, rounds, readings.peaks, str(folder))
    return result, [judge_stage(result, readings), *readings.findings(stage)]
