"""Doctor's checks of this machine. Each performs the operation that the watchdog depends on."""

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

from ddpwatch.doctor.checks import (
    REPAIR_ADVICE,
    Check,
    judge_gpu,
    judge_torch,
    ok,
    problem,
    skipped,
    warning,
)
from ddpwatch.doctor.torch_facts import TorchFacts
from ddpwatch.model import GpuSample, decode
from ddpwatch.observe.gpu.monitor import GpuMonitor
from ddpwatch.observe.resources.sockets import socket_bytes
from ddpwatch.observe.stacks import PTRACE_ADVICE, py_spy, spy
from ddpwatch.text import count, duration, last_line, shorten

TORCH_DEADLINE_S = 120.0
PY_SPY_DEADLINE_S = 20.0
MIB = 2**20
GIB = 2**30

# py-spy's target. It allows ptrace as the probe does in a rank, and exits when its stdin closes.
_TEST_PROCESS = """
import os
from ddpwatch.probe.system.libc import allow_tracer
allow_tracer(os.getppid())
def stands_still():
    os.write(1, b".")
    os.read(0, 1)
stands_still()
"""


def run_command(command: Sequence[str], deadline_s: float) -> tuple[int | None, str]:
    """Returns the exit code, or None if time ran out, and all that the command printed."""
    # No pipe and no unbounded wait: a process that is stuck in the driver can outlive SIGKILL.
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


def error_line(output: str) -> str:
    return shorten(last_line(output), 300) or "it printed nothing"


def check_stacks() -> Check:
    name = "py-spy"
    fallback = "stacks come from the probe, which a frozen rank cannot run"
    if py_spy() is None:
        return warning(name, f"not found; {fallback}", "Run `pip install py-spy`.")
    command = [sys.executable, "-c", _TEST_PROCESS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        assert target.stdout
        target.stdout.read(1)
        dump = spy(target.pid, limit_s=PY_SPY_DEADLINE_S)
    if any(frame.function == "stands_still" for t in dump.threads for frame in t.frames):
        return ok(name, "read the stack of a test process, so ptrace is allowed")
    if dump.denied:
        return warning(name, f"ptrace is denied; {fallback}", f"To allow it, {PTRACE_ADVICE}.")
    advice = "Run `pip install --upgrade py-spy`: each Python release needs a py-spy that knows it."
    return warning(name, f"{dump.error or 'it found no stack'}; {fallback}", advice)


def check_thread_io() -> Check:
    try:
        counters = Path(f"/proc/self/task/{threading.get_native_id()}/io").read_text().split()
    except OSError:
        counters = []
    # Python has read its own modules by now, so zero means a sandbox that counts nothing.
    if counters[:1] == ["rchar:"] and counters[1] != "0":
        return ok("I/O counters", "file reads and writes are counted per thread")
    detail = "this kernel does not count I/O per thread, so a slow checkpoint can look idle"
    advice = "Wrap long reads and writes in `with ddpwatch.pause():`."
    return warning("I/O counters", detail, advice)


def check_sockets() -> Check:
    if socket_bytes(None) is not None:
        return ok("socket counters", "bytes are counted per TCP socket")
    advice = "Run `modprobe tcp_diag` on the host, or wrap downloads in `with ddpwatch.pause():`."
    detail = "this kernel has no sock_diag, so a slow download can look idle"
    return warning("socket counters", detail, advice)


def check_kernel_log(has_gpus: bool, path: str = "/dev/kmsg") -> Check:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        detail = f"{path}: {error.strerror}"
        if not has_gpus:
            return skipped("kernel log", f"{detail}; only GPU faults are read there")
        return warning(
            "kernel log",
            f"{detail}; Xid errors come from NVML alone",
            f"Set the sysctl kernel.dmesg_restrict=0, or give the container {path} and CAP_SYSLOG.",
        )
    return ok("kernel log", f"{path} is readable")


def check_shared_memory(path: str = "/dev/shm") -> Check:
    advice = (
        "Loader workers and NCCL need it. Delete stale files there, or give Docker --shm-size=8g, "
        "or mount an emptyDir with `medium: Memory` on it."
    )
    try:
        total, _, free = shutil.disk_usage(path)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        return problem("/dev/shm", f"can't be used: {error.strerror}", advice)
    if not total:
        return ok("/dev/shm", "has no size limit")
    detail = f"{_size(free)} free of {_size(total)}"
    if free >= GIB:
        return ok("/dev/shm", detail)
    return (problem if free < MIB else warning)("/dev/shm", detail, advice)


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
    name = "GPU processes"
    found = []
    for gpu in gpus:
        used = gpu.memory_used or 0
        if gpu.pids:
            shown = ", ".join(map(_describe_process, gpu.pids[:8]))
            found.append(f"GPU {gpu.index} has {count(len(gpu.pids), 'process')}: {shown}")
        elif used > max(GIB, (gpu.memory_total or 0) // 20):  # the driver keeps some for itself
            found.append(f"GPU {gpu.index} has {_size(used)} in use by no visible process")
    if found:
        advice = "If they are left from an earlier job, end them: `fuser -v /dev/nvidia*` has PIDs."
        return warning(name, "; ".join(found), advice)
    if any(gpu.pids is None for gpu in gpus):
        return skipped(name, "the driver does not list them")
    return ok(name, "none")


def check_gpus(monitor: GpuMonitor, gpus: Sequence[GpuSample], has_cuda: bool) -> Iterator[Check]:
    if gpus and not all(gpu.unresponsive for gpu in gpus):
        driver = f"driver {monitor.driver or 'of unknown version'}"
        yield ok("NVML", f"{driver}, {count(len(gpus), 'GPU')}")
        yield from map(judge_gpu, gpus)
        yield check_leftovers(gpus)
    elif gpus:
        yield problem("NVML", "the driver does not answer", REPAIR_ADVICE)
    elif monitor.absent and monitor.version_mismatch:
        yield problem("NVML", monitor.absent)
    elif has_cuda:
        detail = f"heat and faults can't be seen: {monitor.absent or 'it shows no GPU'}"
        yield warning("NVML", detail, "A container needs `utility` in NVIDIA_DRIVER_CAPABILITIES.")
    else:
        yield skipped("NVML", f"no GPU: {monitor.absent or 'it shows none'}")


def ask_torch() -> TorchFacts | Check:
    """Imports torch in a subprocess. Returns a failed check if that does not work."""
    command = [sys.executable, "-m", "ddpwatch.doctor.torch_facts"]
    code, output = run_command(command, TORCH_DEADLINE_S)
    for line in reversed(output.splitlines()):
        with suppress(ValueError):
            return decode(line.encode(), TorchFacts)
    why = f"can't be imported: {error_line(output)}"
    if code is None:
        why = f"still importing after {duration(TORCH_DEADLINE_S)}"
    return problem("torch", why, f"Try `{sys.executable} -c 'import torch'`.")


def examine(monitor: GpuMonitor) -> tuple[list[Check], TorchFacts | None]:
    answer = ask_torch()
    while not monitor.ready:  # the monitor has its own deadline for a silent driver
        time.sleep(0.05)
    gpus = monitor.poll()
    facts = answer if isinstance(answer, TorchFacts) else None
    has_cuda = bool(facts and facts.gpus)
    checks = [
        *([answer] if isinstance(answer, Check) else judge_torch(answer, len(gpus))),
        *check_gpus(monitor, gpus, has_cuda),
        check_kernel_log(has_cuda or bool(gpus)),
        check_stacks(),
        check_thread_io(),
        check_sockets(),
        check_shared_memory(),
    ]
    return checks, facts
