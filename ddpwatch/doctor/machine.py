"""Doctor's trials of this machine. Each does for real what the watchdog would do."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ddpwatch.doctor.checks import REPAIR_ADVICE, Check, CheckStatus, judge_gpu, judge_torch
from ddpwatch.doctor.torch_facts import TorchFacts
from ddpwatch.model import GpuSample, decode
from ddpwatch.observe.gpu.monitor import GpuMonitor
from ddpwatch.observe.sockets import socket_bytes
from ddpwatch.observe.stacks import PTRACE_ADVICE, py_spy, spy
from ddpwatch.text import count, duration, shorten

TORCH_DEADLINE_S, PY_SPY_DEADLINE_S = 120.0, 20.0
MIB, GIB = 2**20, 2**30

# It lets doctor trace it as the probe lets the watchdog, and ends when doctor's pipe closes.
_STAND_IN = """
import os
from ddpwatch.probe.libc import allow_tracer
allow_tracer(os.getppid())
def stands_still():
    os.write(1, b".")
    os.read(0, 1)
stands_still()
"""


def run_command(command: Sequence[str], deadline_s: float) -> tuple[int | None, str]:
    """The exit code, or None if time ran out, and all that the command printed."""
    # A file and a bounded wait, since a process inside the driver can outlive SIGKILL.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            code = process.wait(deadline_s)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
        output.seek(0)
        return code, output.read().decode(errors="replace")


def last_line(output: str) -> str:
    return shorten(output.strip().rpartition("\n")[2], 300) or "it printed nothing"


def check_stacks() -> Check:
    name, fallback = "py-spy", "stacks come from the probe, which a frozen rank cannot run"
    if py_spy() is None:
        advice = "Run `pip install py-spy`."
        return Check(name, CheckStatus.WARNING, f"not found; {fallback}", advice)
    command = [sys.executable, "-c", _STAND_IN]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        assert target.stdout
        target.stdout.read(1)
        dump = spy(target.pid, limit_s=PY_SPY_DEADLINE_S)
    if any(frame.function == "stands_still" for t in dump.threads for frame in t.frames):
        return Check(name, CheckStatus.OK, "read the stack of a test process, so ptrace is allowed")
    if dump.denied:
        advice = f"To allow it, {PTRACE_ADVICE}."
        return Check(name, CheckStatus.WARNING, f"ptrace is denied; {fallback}", advice)
    advice = "Run `pip install --upgrade py-spy`: each Python release needs a py-spy that knows it."
    return Check(
        name, CheckStatus.WARNING, f"{dump.error or 'it found no stack'}; {fallback}", advice
    )


def check_thread_io() -> Check:
    try:
        counters = Path(f"/proc/self/task/{threading.get_native_id()}/io").read_text().split()
    except OSError:
        counters = []
    # Python has read its own modules by now, so a zero is a sandbox that does not count.
    if counters[:1] == ["rchar:"] and counters[1] != "0":
        return Check("I/O counters", CheckStatus.OK, "file reads and writes are counted per thread")
    return Check(
        "I/O counters",
        CheckStatus.WARNING,
        "this kernel does not count I/O per thread, so a slow checkpoint can look idle",
        "Wrap long reads and writes in `with ddpwatch.pause():`.",
    )


def check_sockets() -> Check:
    if socket_bytes(None) is not None:
        return Check("socket counters", CheckStatus.OK, "bytes are counted per TCP socket")
    return Check(
        "socket counters",
        CheckStatus.WARNING,
        "this kernel has no sock_diag, so a slow download can look idle",
        "Run `modprobe tcp_diag` on the host, or wrap downloads in `with ddpwatch.pause():`.",
    )


def check_kernel_log(has_gpus: bool, path: str = "/dev/kmsg") -> Check:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        detail = f"{path}: {error.strerror}"
        if not has_gpus:
            return Check(
                "kernel log", CheckStatus.SKIPPED, f"{detail}; only GPU faults are read there"
            )
        return Check(
            "kernel log",
            CheckStatus.WARNING,
            f"{detail}; Xid errors come from NVML alone",
            f"Set the sysctl kernel.dmesg_restrict=0, or give the container {path} and CAP_SYSLOG.",
        )
    return Check("kernel log", CheckStatus.OK, f"{path} is readable")


def check_shared_memory(path: str = "/dev/shm") -> Check:
    advice = (
        "Loader workers and NCCL need it. Delete stale files there, or give Docker --shm-size=8g, "
        "or mount an emptyDir with `medium: Memory` on it."
    )
    try:
        total, _, free = shutil.disk_usage(path)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        return Check("/dev/shm", CheckStatus.PROBLEM, f"can't be used: {error.strerror}", advice)
    if not total:
        return Check("/dev/shm", CheckStatus.OK, "has no size limit")
    detail = f"{_size(free)} free of {_size(total)}"
    if free >= GIB:
        return Check("/dev/shm", CheckStatus.OK, detail)
    return Check(
        "/dev/shm", CheckStatus.PROBLEM if free < MIB else CheckStatus.WARNING, detail, advice
    )


def _size(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size // MIB} MiB"


def _describe_process(pid: int) -> str:
    # NVML may give the host's PIDs, which in a container belong to something else.
    with suppress(OSError, psutil.Error):
        if "/libcuda.so" in Path(f"/proc/{pid}/maps").read_text(errors="replace"):
            process = psutil.Process(pid)
            age = duration(max(0.0, time.time() - process.create_time()))
            orphan = ", orphaned" if process.ppid() == 1 else ""
            return f"{pid} ({process.name()}, {age} old{orphan})"
    return f"{pid} (not visible from here)"


def check_leftovers(gpus: Sequence[GpuSample]) -> Check:
    name, found = "GPU processes", []
    for gpu in gpus:
        used = gpu.memory_used or 0
        if gpu.pids:
            shown = ", ".join(map(_describe_process, gpu.pids[:8]))
            found.append(f"GPU {gpu.index} has {count(len(gpu.pids), 'process')}: {shown}")
        elif used > max(GIB, (gpu.memory_total or 0) // 20):  # the driver keeps some for itself
            found.append(f"GPU {gpu.index} has {_size(used)} in use by no visible process")
    if found:
        advice = "If they are left from an earlier job, end them: `fuser -v /dev/nvidia*` has PIDs."
        return Check(name, CheckStatus.WARNING, "; ".join(found), advice)
    if any(gpu.pids is None for gpu in gpus):
        return Check(name, CheckStatus.SKIPPED, "the driver does not list them")
    return Check(name, CheckStatus.OK, "none")


def first_sample(monitor: GpuMonitor) -> tuple[GpuSample, ...]:
    while not monitor.ready:  # it gives up on a silent driver by itself
        time.sleep(0.05)
    return monitor.poll()


def check_gpus(monitor: GpuMonitor, gpus: Sequence[GpuSample], usable: bool) -> Iterator[Check]:
    """`usable` says that torch found a GPU."""
    if gpus and not all(gpu.unresponsive for gpu in gpus):
        driver = f"driver {monitor.driver or 'of unknown version'}"
        yield Check("NVML", CheckStatus.OK, f"{driver}, {count(len(gpus), 'GPU')}")
        yield from map(judge_gpu, gpus)
        yield check_leftovers(gpus)
    elif gpus:
        yield Check("NVML", CheckStatus.PROBLEM, "the driver does not answer", REPAIR_ADVICE)
    elif monitor.absent and "differ in version" in monitor.absent:
        yield Check("NVML", CheckStatus.PROBLEM, monitor.absent)
    elif usable:
        yield Check(
            "NVML",
            CheckStatus.WARNING,
            f"heat and faults can't be seen: {monitor.absent or 'it shows no GPU'}",
            "A container needs `utility` in NVIDIA_DRIVER_CAPABILITIES.",
        )
    else:
        yield Check("NVML", CheckStatus.SKIPPED, f"no GPU: {monitor.absent or 'it shows none'}")


def ask_torch() -> TorchFacts | Check:
    """The facts, or why there are none."""
    command = [sys.executable, "-m", "ddpwatch.doctor.torch_facts"]
    code, output = run_command(command, TORCH_DEADLINE_S)
    for line in reversed(output.splitlines()):
        with suppress(ValueError):
            return decode(line.encode(), TorchFacts)
    why = f"still importing after {duration(TORCH_DEADLINE_S)}" if code is None else None
    return Check(
        "torch",
        CheckStatus.PROBLEM,
        why or f"can't be imported: {last_line(output)}",
        f"Try `{sys.executable} -c 'import torch'`.",
    )


def examine(monitor: GpuMonitor) -> tuple[list[Check], TorchFacts | None]:
    answer = ask_torch()
    gpus = first_sample(monitor)
    facts = answer if isinstance(answer, TorchFacts) else None
    usable = bool(facts and facts.gpus)
    checks = [
        *([answer] if isinstance(answer, Check) else judge_torch(answer, len(gpus))),
        *check_gpus(monitor, gpus, usable),
        check_kernel_log(usable or bool(gpus)),
        check_stacks(),
        check_thread_io(),
        check_sockets(),
        check_shared_memory(),
    ]
    return checks, facts
