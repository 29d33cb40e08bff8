"""Every stack of every rank and child, for an incident."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ddpwatch.model import Child, DetailLevel, RankSample, State, Thread, Worker
from ddpwatch.observe import stacks
from ddpwatch.observe.heartbeats import Heartbeat, ProcessId
from ddpwatch.observe.observer import Observer
from ddpwatch.observe.processes import procfs
from ddpwatch.probe.system.libc import THREAD_NAME

PROBE_REPLY_S = 1.5
PY_SPY_S = 3.0
NATIVE_PY_SPY_S = 4.0
STACK_SIGNAL = signal.SIGRTMIN + 7  # on which the probe has faulthandler dump all stacks
MAX_PY_SPY_PROCESSES = 16


def capture(
    observer: Observer,
    workers: Sequence[Worker],
    ranks: Sequence[RankSample],
    *,
    final: bool,
    native: Sequence[int],
) -> list[RankSample]:
    """Adds stacks and children to `ranks`. `final`, just before a kill, allows risky methods."""
    number = observer.ask(DetailLevel.OPS, capture=True, final=final)
    proc = observer.heartbeats.proc
    descendants = observer.descendants().descendants
    stats = {pid: proc.stat(pid) for pids in descendants.values() for pid in pids}
    children = {pid: s for pid, s in stats.items() if s and s.state is not State.EXITED}
    pythons = {pid for pid in children if proc.is_python(pid)}

    def answers() -> dict[int, Heartbeat]:
        observer.process_table.update(time.monotonic(), workers, full=True)
        beats = {p.pid: p.beat for p in observer.process_table.processes.values()}
        return {pid: b for pid, b in beats.items() if b and b.stacks == number and b.look}

    def gone(pid: int) -> bool:
        stat = proc.stat(pid)
        return stat is None or stat.state is State.EXITED

    # After a crash, don't wait for a rank that has just reported its own exception: its probe has
    # ended, and Python takes a second to unload torch.
    crashed = final and any(rank.exit_code for rank in ranks)
    leaving = {r.pid for r in ranks if crashed and _just_failed(r)}
    expected = {rank.pid for rank in ranks if rank.fresh and rank.pid} - leaving
    expected |= {pid for pid in pythons if not proc.local or _has_probe_thread(pid)}
    _wait_until(lambda: all(map(gone, expected - answers().keys())), PROBE_REPLY_S)
    beats = answers()
    threads = {pid: b.threads for pid, b in beats.items() if any(t.frames for t in b.threads)}
    # Prefer the samples' own stacks, since the verdict was reached on them.
    for rank in ranks:
        if rank.pid and any(f.code for t in rank.threads for f in t.frames):
            threads[rank.pid] = rank.threads

    live = [r.pid for r in ranks if r.alive and r.pid and r.pid not in leaving and proc.local]
    missing = [pid for pid in (*live, *pythons) if not threads.get(pid) and proc.local]
    need_native = [
        r.pid
        for r in ranks
        if r.pid and r.pid in live and r.rank in native
        if r.state is not State.STOPPED and not any(t.native for t in r.threads)
    ]
    with ThreadPoolExecutor(MAX_PY_SPY_PROCESSES) as pool:
        deadline = time.monotonic() + PY_SPY_S
        plain = pool.map(
            lambda pid: stacks.spy(pid, limit_s=max(0.01, deadline - time.monotonic())), missing
        )
        natives = pool.map(
            lambda pid: stacks.spy(pid, native=True, limit_s=NATIVE_PY_SPY_S), need_native
        )
        threads |= {pid: dump.threads for pid, dump in zip(missing, plain, strict=True)}
        for pid, dump in zip(need_native, natives, strict=True):
            threads[pid] = stacks.with_native(threads[pid], dump)
    if final:
        unread = [p.identity for p in observer.process_table.ranks.values() if p.pid in live]
        unread += [ProcessId(children[pid].started, pid) for pid in pythons if proc.local]
        threads |= _faulthandler_stacks(observer, [p for p in unread if not threads.get(p.pid)])

    def complete(rank: RankSample) -> RankSample:
        process = observer.process_table.ranks.get(rank.rank)
        seen = process.last_stack if process else ()
        last = (Thread("training thread, when last seen", seen, stale=True),) if seen else ()
        rank = replace(rank, history=process.beat.history if process and process.beat else None)
        if not rank.alive or rank.pid is None:
            return replace(rank, threads=rank.threads or last)
        own = [pid for pid in sorted(descendants.get(rank.pid, ())) if pid in children]
        known = {pid: Child(pid, children[pid].name, children[pid].state) for pid in own}
        # What was read of a child holds only while it lives; an exit is evidence in itself.
        known |= {c.pid: c for c in rank.children if c.pid in known or c.state is State.EXITED}
        beat = beats.get(rank.pid)
        return replace(
            rank,
            threads=threads.get(rank.pid) or last,
            position=rank.position or (beat.position if beat else None),
            children=tuple(
                replace(child, threads=child.threads or threads.get(pid, ()))
                for pid, child in sorted(known.items())
            ),
        )

    return [complete(rank) for rank in ranks]


def _has_probe_thread(pid: int) -> bool:
    return any(stat.name == THREAD_NAME for stat in procfs.LOCAL.thread_stats(pid))


def _just_failed(rank: RankSample) -> bool:
    return rank.raised_fatally and (rank.ended_s or 0) < PROBE_REPLY_S


def _wait_until(condition: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.04)


def _faulthandler_stacks(
    observer: Observer, processes: Sequence[ProcessId]
) -> dict[int, tuple[Thread, ...]]:
    """This is the last resort, if a rank holds the GIL and ptrace is denied.

    It can crash the rank.
    """
    read = observer.heartbeats.faulthandler_dump
    proc = observer.heartbeats.proc
    asked = [p for p in processes if read(p) is not None]
    frozen = []
    for process in asked:
        stat = proc.stat(process.pid)
        if stat and stat.started == process.started:
            with contextlib.suppress(OSError):
                os.kill(process.pid, STACK_SIGNAL)
                if stat.state is State.STOPPED:
                    os.kill(process.pid, signal.SIGCONT)
                    frozen.append(process.pid)
    previous: list[str | None] = []

    def written() -> bool:
        texts = [read(process) for process in asked]
        done = all(texts) and texts == previous
        previous[:] = texts
        return done

    _wait_until(written, 1.0)
    for pid in frozen:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGSTOP)
    return {p.pid: stacks.parse_faulthandler(read(p) or "", p.pid) for p in asked}
