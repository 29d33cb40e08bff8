"""Keeps track of the job's processes: who reports, who is a rank, and how each one ended."""

import re
import signal
from collections.abc import Sequence

from ddpwatch.model import State, Worker
from ddpwatch.observe.heartbeats import Heartbeats, ProcessId
from ddpwatch.observe.processes import rank_assignment, ray_failures
from ddpwatch.observe.processes.rank_assignment import Process

# A launcher reaps its ranks itself, so their exit codes survive only in its exception.
_SPAWN_DEATH = re.compile(r"process (\d+) terminated with (?:signal (SIG\w+)|exit code (\d+))")
_TORCHRUN_DEATH = re.compile(r"exitcode\s*: (-?\d+) \(pid: (\d+)\)")


class ProcessTable:
    """Maps ranks to processes for one attempt. Only the loop's thread calls `update`."""

    def __init__(self, heartbeats: Heartbeats) -> None:
        self._heartbeats = heartbeats
        self._proc = heartbeats.proc
        self.processes: dict[ProcessId, Process] = {}
        self._workers: dict[int, Process] = {}
        self._next_full = 0.0
        self.ranks: dict[int, Process] = {}
        self.clash = False
        self._heard: set[ProcessId] = set()

    def update(self, now: float, workers: Sequence[Worker], *, full: bool) -> None:
        """Read the ranks; read all other processes once a second, or if `full`."""
        for worker in workers:
            if worker.pid not in self._workers:
                stat = self._proc.stat(worker.pid)
                identity = ProcessId(stat.started if stat else 0, worker.pid)
                self._workers[worker.pid] = self._add(identity)
        reported, present = self._heartbeats.senders()
        newcomers = [self._add(i) for i in reported if i not in self.processes]
        unheard = any(p.beat is None and p.identity in reported for p in self.processes.values())
        exited = [worker for worker in workers if worker.exit_code is not None]
        full = full or unheard or now >= self._next_full or bool(exited)
        for process in list((self.processes if full else self.ranks).values()):
            self._refresh(process, now)
        for worker in exited:
            process = self._workers[worker.pid]
            process.exit_code = worker.exit_code
            process.died_at = process.died_at or now
        if full:
            self._next_full = now + 1
            self._assign(now, workers, newcomers)
            self._heard |= {p.identity for p in self.ranks.values() if p.beat}
            self._read_exit_codes_from_launchers()
            ray_failures.amend(self.ranks, self.processes.values())
            self._forget(present)

    @property
    def reporters(self) -> int:
        """Returns how many ranks have ever been heard from."""
        return len(self._heard)

    def exit_code(self, rank: int, workers: Sequence[Worker]) -> int | None:
        process = self.ranks[rank]
        known = [process.exit_code, *(w.exit_code for w in workers if w.rank == rank)]
        if process.exit_code is None and process.beat and process.beat.ended_s is not None:
            known.append(process.beat.exit_code or 0)
        return next((code for code in known if code), 0 if 0 in known else None)

    def _add(self, identity: ProcessId) -> Process:
        for worker in self._workers.values():
            if worker.identity == ProcessId(0, identity.pid):  # it exited before we read its start
                del self.processes[worker.identity]
                worker.identity = identity
                self.processes[identity] = worker
        process = Process(identity, self._proc.ancestors(identity.pid))
        return self.processes.setdefault(identity, process)

    def _refresh(self, process: Process, now: float) -> None:
        if process.died_at is None:
            stat = self._proc.stat(process.pid)
            if stat is None or stat.started != process.identity.started:
                process.died_at = now
            elif stat.state is State.EXITED:
                process.died_at = now
                process.exit_code = stat.exit_code
        if process.died_at in (None, now) or process.beat is None:
            try:
                process.beat = self._heartbeats.load(process.identity)
                process.corrupt = False
            except ValueError as error:
                process.corrupt = True
                self._heartbeats.trouble = f"a heartbeat of pid {process.pid} is corrupt: {error}"
            except OSError:
                pass
            for thread in process.beat.threads if process.beat else ():
                if thread.training and thread.frames:
                    process.last_stack = thread.frames

    def _assign(self, now: float, workers: Sequence[Worker], newcomers: Sequence[Process]) -> None:
        known = list(self.processes.values())
        if workers[0].rank is not None:
            self.ranks = {
                w.rank or 0: rank_assignment.under(self._workers[w.pid], known) for w in workers
            }
            return
        newcomers = rank_assignment.without_helpers(newcomers, known)
        alive = [p for p in rank_assignment.without_helpers(known, known) if p.died_at is None]
        # A process that was dead when first seen may be a rank that failed at once.
        failed = [p for p in newcomers if p.failed]
        ranks, self.clash = rank_assignment.claims(alive or failed)
        ranks = rank_assignment.carry_over(self.ranks, ranks)
        # So may one that was no rank at the last look, and has become one and failed since.
        died = [p for p in known if p.died_at == now and p not in ranks.values()]
        ranks = rank_assignment.add_unseen(ranks, rank_assignment.without_helpers(died, known))
        self.ranks = ranks or {0: self._workers[workers[0].pid]}

    def _read_exit_codes_from_launchers(self) -> None:
        dead = [p for p in self.ranks.values() if p.died_at is not None and p.exit_code is None]
        for launcher in self.processes.values() if dead else ():
            failure = launcher.beat.failure if launcher.beat else None
            message = failure.message if failure else ""
            by_pid = {int(pid): int(code) for code, pid in _TORCHRUN_DEATH.findall(message)}
            by_index = {
                int(index): -getattr(signal, name, 0) if name else int(code)
                for index, name, code in _SPAWN_DEATH.findall(message)
            }
            for process in dead:
                index = process.beat.spawn_index if process.beat else None
                spawned = None if index is None else by_index.get(index)
                process.exit_code = by_pid.get(process.pid, spawned or process.exit_code)

    def _forget(self, present: set[ProcessId]) -> None:
        keep = {p.identity for p in (*self.ranks.values(), *self._workers.values())}
        failed = any(p.failed for p in self.ranks.values())
        for identity in present - keep if not failed else ():
            if process := self.processes.get(identity):
                gone = process.died_at is not None
            else:
                gone = self._proc.stat(identity.pid) is None and not self._heartbeats.read(identity)
            if gone:
                self.processes.pop(identity, None)
                self._heartbeats.forget(identity)
