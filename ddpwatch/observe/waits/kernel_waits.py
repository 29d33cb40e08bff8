"""What the kernel says that a thread, or a whole process, waits for. Any of this may block."""

import os
import re
import signal
import sys
from dataclasses import replace

from ddpwatch import text
from ddpwatch.model import Awaited, Child, InitArgs, State, WaitKind
from ddpwatch.observe.processes.procfs import LOCAL, Stat, read_whole
from ddpwatch.observe.waits import descriptors, syscalls
from ddpwatch.observe.waits.syscalls import Syscall
from ddpwatch.probe.mailbox import STACK_SIGNAL
from ddpwatch.probe.system.libc import THREAD_NAME

_CURRENT_FOLDER = -100
_MAX_PATH = 1024
_OPENMP = re.compile(r"/lib[gi]?omp[^/]*$")
_SOCKET = re.compile(r"socket:\[(\d+)\]")
_FIFO_WAITS = re.compile(r"fifo|pipe|wait_for_partner")
# Python, faulthandler, glibc, readline, torch and the probe catch these in any process.
_ROUTINE_SIGNALS = {32, 33, STACK_SIGNAL} | {
    getattr(signal, f"SIG{name}")
    for name in ("INT", "ILL", "ABRT", "BUS", "FPE", "SEGV", "CHLD", "WINCH")
}


def with_mount(pid: int, awaited: Awaited) -> Awaited:
    """Adds the mount to a wait on a path. A file lock gets its holders too."""
    path = os.path.normpath(os.path.join(descriptors.link(pid, "cwd"), awaited.name))
    holders = descriptors.lock_holders(path) if awaited.kind is WaitKind.FILE_LOCK else ()
    return replace(awaited, name=path, mount=descriptors.mount(pid, path), pids=holders)


def _file(pid: int, tid: int, path: str) -> Awaited:
    fifo = _FIFO_WAITS.search(read_whole(f"{pid}/task/{tid}/wchan"))
    return with_mount(pid, Awaited(WaitKind.FIFO if fifo else WaitKind.FILE, path))


def _socket(pid: int, inode: int, call: Syscall) -> Awaited:
    found = next((s for s in descriptors.tcp_sockets(pid) or () if s.inode == inode), None)
    if found is None:
        kind = {"accept": WaitKind.ACCEPT, "connect": WaitKind.CONNECT}.get(call.name)
        return Awaited(kind or WaitKind.SOCKET, descriptors.unix_path(pid, inode))
    kinds = {descriptors.LISTENING: WaitKind.ACCEPT, descriptors.CONNECTING: WaitKind.CONNECT}
    host, port = found.local if found.state == descriptors.LISTENING else found.peer
    name = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return Awaited(kinds.get(found.state, WaitKind.SOCKET), name)


def _descriptor(pid: int, tid: int, descriptor: int, call: Syscall) -> Awaited | None:
    target = descriptors.link(pid, f"fd/{descriptor}")
    if call.name in ("read", "poll") and (descriptor == 0 or target == "/dev/tty"):
        return Awaited(WaitKind.STDIN)
    if socket := _SOCKET.fullmatch(target):
        return _socket(pid, int(socket[1]), call)
    if target.startswith("pipe:"):
        return Awaited(WaitKind.OUTPUT) if descriptor in (1, 2) else Awaited(WaitKind.PIPE, target)
    if not target.startswith("/") or target.startswith("/dev/") > target.startswith("/dev/shm/"):
        return None
    if call.locks_file:
        return with_mount(pid, Awaited(WaitKind.FILE_LOCK, target))
    return _file(pid, tid, target)


def _path(pid: int, tid: int, folder: int, address: int) -> Awaited | None:
    raw, ended, _ = syscalls.memory(pid, address, _MAX_PATH).partition(b"\0")
    base = descriptors.link(pid, "cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}")
    path = os.path.join(base, text.unicode(os.fsdecode(raw)))
    return _file(pid, tid, path) if ended and path.startswith("/") else None


def _awaited(pid: int, tid: int, call: Syscall) -> Awaited | None:
    if call.name == "futex":
        if _OPENMP.search(syscalls.library(pid, call.address)):
            return Awaited(WaitKind.OPENMP)
        return Awaited(WaitKind.LOCK) if call.is_untimed_futex else None
    if call.name == "wait4":
        child = call.signed(0)
        listed = [child] if child > 0 else read_whole(f"{pid}/task/{tid}/children").split()
        return Awaited(WaitKind.CHILD, pids=tuple(map(int, listed)), certain=child > 0)
    if call.name == "path":
        return _path(pid, tid, _CURRENT_FOLDER, call.arguments[0])
    if call.name == "at":
        return _path(pid, tid, call.signed(0), call.arguments[1])
    if call.name == "poll":
        first = syscalls.memory(pid, call.arguments[0], 4) if call.arguments[1] == 1 else b""
        return _descriptor(pid, tid, int.from_bytes(first, sys.byteorder), call) if first else None
    return _descriptor(pid, tid, call.signed(0), call)


def of_thread(pid: int, tid: int) -> Awaited | None:
    """Returns what the thread waits for.

    If it moved while we looked, its descriptors may have changed, and the result is None.
    """
    call = syscalls.of_thread(pid, tid)
    found = _awaited(pid, tid, call) if call else None
    return found if found and syscalls.of_thread(pid, tid) == call else None


def with_sockets(pid: int, init: InitArgs) -> InitArgs:
    sockets = descriptors.tcp_sockets(pid) if init.port else None
    if sockets is None:
        return init
    own = LOCAL.socket_inodes(pid)
    connected = (s for s in sockets if s.state == descriptors.ESTABLISHED and s.inode in own)
    return replace(
        init,
        listening=any(
            s.state == descriptors.LISTENING and s.local[1] == init.port for s in sockets
        ),
        # Without permission to list its descriptors, a process seems to have no sockets.
        reached=any(s.peer[1] == init.port for s in connected) if LOCAL.open_targets(pid) else None,
    )


def _shares_tensors(pid: int, call: Syscall) -> bool:
    """Says whether this is the worker's thread that hands a batch's descriptors to the rank."""
    socket = _SOCKET.fullmatch(descriptors.link(pid, f"fd/{call.signed(0)}"))
    path = descriptors.unix_path(pid, int(socket[1])) if socket and call.name == "accept" else ""
    return "/pymp-" in path or path.startswith("@listener-")


def _is_idle(pid: int, call: Syscall) -> bool:
    if call.name == "read":  # standard input comes from outside the job
        descriptor = call.signed(0)
        return descriptor > 0 and descriptors.link(pid, f"fd/{descriptor}").startswith("pipe:")
    return call.is_untimed_futex or call.name == "wait4"


def _caught_signals(pid: int) -> set[int]:
    found = re.search(r"SigCgt:\s*([0-9a-f]+)", read_whole(f"{pid}/status"))
    mask = int(found[1], 16) if found else -1
    return {number for number in range(1, 65) if mask >> number - 1 & 1}


def of_process(pid: int, stat: Stat) -> tuple[Child, object]:
    """Describes the process and its wait.

    If it is idle, this also returns a value that changes when any of its threads wakes.
    """
    child = Child(pid, stat.name, stat.state, forked=stat.forked, exit_code=stat.exit_code)
    if stat.state is State.EXITED:
        return child, None
    worker = child.is_loader_worker
    child = replace(child, awaited=of_thread(pid, pid))
    waits = []
    for tid in LOCAL.thread_ids(pid):
        thread = LOCAL.stat(pid, tid)
        call = syscalls.of_thread(pid, tid)
        if (thread and thread.name == THREAD_NAME) or (
            worker and call and tid != pid and _shares_tensors(pid, call)
        ):
            continue
        if not (thread and thread.state is State.SLEEPING and call and _is_idle(pid, call)):
            return child, None
        waits.append((tid, call, LOCAL.wakeups(pid, tid)))
    # A loader's worker catches SIGTERM only to exit.
    caught = _caught_signals(pid) - _ROUTINE_SIGNALS - ({signal.SIGTERM} if worker else set())
    child = replace(
        child,
        idle=bool(waits),
        locked=bool(waits) and all(call.is_private_lock for _, call, _ in waits),
        alarm=bool(read_whole(f"{pid}/timers")),
        handles_signals=bool(caught),
    )
    return child, (stat.started, waits) if waits else None
