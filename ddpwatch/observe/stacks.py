"""Stacks from outside a process: py-spy's, and those that faulthandler leaves."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ddpwatch.model import HELPER_ENVIRONMENT, NAMELESS, Frame, Thread
from ddpwatch.observe.source_lines import with_source

PTRACE_ADVICE = (
    "run as root or with sudo, or set kernel.yama.ptrace_scope=0; in Docker add "
    "--cap-add SYS_PTRACE, and in Kubernetes add SYS_PTRACE to securityContext.capabilities"
)
NOT_INSTALLED = "py-spy is not installed; pip install py-spy"
MAX_FAULT_LINES = 10_500  # faulthandler stops at 100 threads of 100 frames
# Read now, since sysconfig's first use is not safe from several threads.
_SCRIPTS = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"))
_PROBE = "/_ddpwatch_probe/"
_FAULT_THREAD = re.compile(r"^(Current thread|Thread) 0x[0-9a-f]+.*:$")
_FAULT_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$')


@dataclass(frozen=True, slots=True)
class Dump:
    threads: tuple[Thread, ...] = ()
    gil_held: bool = False
    denied: bool = False
    broken: bool = False  # py-spy itself is missing, or hangs
    error: str | None = None


@cache
def py_spy() -> str | None:
    # Its wheel puts it beside the interpreter, which need not be on PATH.
    folders = [os.path.dirname(sys.executable), *_SCRIPTS, os.environ.get("PATH", "")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def _frame(file: str, line: int, function: str) -> Frame:
    return Frame(file, line, function.rpartition(".")[2])


def spy(pid: int, *, native: bool = False, limit_s: float = 5.0) -> Dump:
    """Every Python thread. Only `native` pauses the process, or fails on a stopped one."""
    program = py_spy()
    if program is None:
        return Dump(broken=True, error=NOT_INSTALLED)
    command = [program, "dump", "--json", "--native" if native else "--nonblocking", f"--pid={pid}"]
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=HELPER_ENVIRONMENT,
            start_new_session=True,
        )
    except OSError as error:
        return Dump(broken=True, error=f"py-spy did not start: {error.strerror}")
    try:
        out, err = process.communicate(timeout=limit_s)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate(timeout=0.2)  # it may be unkillable, on a dead mount
        # A native dump is slow at the best of times.
        return Dump(broken=not native, error=f"py-spy did not answer in {limit_s:g} s")
    try:
        return parse_spy(json.loads(out.decode(errors="replace")), pid)
    except (ValueError, KeyError, TypeError):
        output = (err + out).decode(errors="replace").strip()
        denied = bool(re.search("permission denied|not permitted", output, re.I))
        return Dump(
            denied=denied, error=output.partition("\n")[0][:200] or "py-spy printed nothing"
        )


def parse_spy(traces: Sequence[dict[str, Any]], pid: int) -> Dump:
    threads = []
    for trace in traces:
        frames: list[Frame] = []
        native: list[str] = []
        for frame in trace["frames"]:
            address = frame["name"].startswith("0x")
            if frame["filename"].endswith((".py", ">")) or not (frame.get("module") or address):
                frames.append(_frame(frame["filename"], frame["line"], frame["name"]))
            elif not frames and address:
                native.append(f"{NAMELESS} in {os.path.basename(frame['filename'])[:80]}")
            elif not frames:
                native.append(frame["name"].partition("(")[0][:120] or frame["name"][:120])
        if frames and _PROBE not in frames[-1].file:
            name = trace.get("thread_name")
            tid = trace.get("os_thread_id")
            threads.append(
                Thread(
                    name or "native thread",
                    tuple(frame for frame in frames if _PROBE not in frame.file),
                    tid,
                    training=tid == pid or name == "MainThread",
                    foreign=not name,
                    native=tuple(native[:24]),
                )
            )
    if threads and not any(thread.training for thread in threads):
        threads[-1] = replace(threads[-1], name="MainThread", training=True, foreign=False)
    return Dump(with_source(threads, pid), gil_held=any(trace.get("owns_gil") for trace in traces))


def with_native(threads: Sequence[Thread], dump: Dump) -> tuple[Thread, ...]:
    """Add the dump's native frames to each thread that is still at the same line."""

    def innermost(thread: Thread) -> list[tuple[str, int]]:
        return [(frame.file, frame.line) for frame in thread.frames[:1]]

    def merged(thread: Thread) -> Thread:
        for other in dump.threads:
            if innermost(other) == innermost(thread) and thread.tid in (None, other.tid):
                return replace(thread, native=other.native)
        return thread

    return tuple(map(merged, threads))


def parse_faulthandler(text: str, pid: int | None = None) -> tuple[Thread, ...]:
    """Returns the last dump in `text`.

    The thread that took the signal is named `current thread`.
    """
    stacks: list[tuple[bool, list[Frame]]] = []
    for line in text.rpartition("Fatal Python error")[2].splitlines()[-MAX_FAULT_LINES:]:
        if heading := _FAULT_THREAD.match(line):
            stacks.append((heading[1] != "Thread", []))
        elif stacks and (frame := _FAULT_FRAME.match(line)):
            file = frame[1].encode("ascii", "replace").decode("unicode_escape", "replace")
            file = file.encode(errors="replace").decode()
            stacks[-1][1].append(_frame(file, int(frame[2]), frame[3]))
    stacks = [(own, frames) for own, frames in stacks if frames and _PROBE not in frames[-1].file]
    # The oldest thread comes last.
    threads = (
        Thread("current thread" if own else "thread", tuple(frames), training=index == len(stacks))
        for index, (own, frames) in enumerate(stacks, 1)
    )
    return with_source(threads, pid)
