"""One attempt's ranks, sampled at the level of detail that the loop asks for."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ddpwatch.model import DetailLevel, GpuSample, RankSample, State, WeightReport, Worker
from ddpwatch.model.ranks import Activity, Thread, World
from ddpwatch.model.waste import WasteReport
from ddpwatch.observe import stacks
from ddpwatch.observe.heartbeats import Heartbeat, Heartbeats
from ddpwatch.observe.processes.process_table import ProcessTable
from ddpwatch.observe.processes.rank_assignment import Process
from ddpwatch.observe.resources import sockets
from ddpwatch.observe.resources.activity import ActivityMeter
from ddpwatch.observe.resources.oom_kills import OomKills
from ddpwatch.observe.served_recorder import ServedRecorder
from ddpwatch.observe.spy_cache import SpyCache
from ddpwatch.observe.waits.wait_reader import Family, WaitReader

FRESH_HEARTBEAT_S = 1.5
FRESH_STEADY_S = 2.5
_NO_WASTE = WasteReport()
NATIVE_AFTER_S = 5.0
GPU_MEMORY_BUSY_PERCENT = 1  # on an H200, spin-waits read 0, and fp32 matmuls as little as 2


class Observer:
    """Builds one attempt's RankSamples from heartbeats, /proc and py-spy.

    Called on the loop's thread. It never waits for a probe or for py-spy.
    """

    def __init__(self, heartbeats: Heartbeats, job_pids: Callable[[], dict[int, int]]) -> None:
        """`job_pids` gives the parent of every process of the job."""
        self.heartbeats = heartbeats
        self.process_table = ProcessTable(heartbeats)
        self._job_pids = job_pids
        self._proc = heartbeats.proc
        self._oom_kills = OomKills(time.monotonic())
        self._meters: dict[int, ActivityMeter] = {}
        self._spies: dict[tuple[int, bool], SpyCache] = {}
        self._waits: dict[int, WaitReader] = {}
        self._served: dict[int, ServedRecorder] = {}
        self._loaded_gpus: set[int] = set()  # those that have shown some load
        self.rdma_bytes_per_s = 0.0  # of this whole node
        self._family = Family({}, [], {})  # as of the last reading
        self._level = DetailLevel.STATUS
        self._captures = 0
        self._detailed_since = self._next_reading = 0.0
        if stacks.py_spy() is None:
            heartbeats.trouble = stacks.NOT_INSTALLED

    def ask(
        self, level: DetailLevel, *, capture: bool = False, final: bool = False, usual_s: float = 0
    ) -> int:
        """Tell the probes what to report. Returns the number of the latest capture."""
        if not self._level:
            self._meters = {}
            self._spies = {}
            self._waits = {}
            self._served = {}
            self._detailed_since = self._next_reading = time.monotonic()
        self._level = level
        self._captures += capture
        ranks = [process.identity for process in self.process_table.ranks.values()]
        self.heartbeats.ask(level, ranks, self._captures, final=final, usual_s=usual_s)
        return self._captures

    def sample(self, workers: Sequence[Worker], gpus: Sequence[GpuSample]) -> list[RankSample]:
        now = time.monotonic()
        self.process_table.update(now, workers, full=False)
        self._oom_kills.update(now)
        gpus = self.trusted(gpus)
        if self._level and now >= self._next_reading:
            self._next_reading = now + (0.2 if now - self._detailed_since < 5 else 0.9)
            self._read_meters(now)
        return [
            self._sample(now, rank, process, workers, gpus)
            for rank, process in sorted(self.process_table.ranks.items())
        ]

    def trusted(self, gpus: Sequence[GpuSample]) -> list[GpuSample]:
        """Under WSL a GPU's load can read 0 for ever, so 0 counts only once it has read more."""
        self._loaded_gpus.update(g.index for g in gpus if g.utilization or g.memory_utilization)
        return [gpu for gpu in gpus if gpu.index in self._loaded_gpus]

    def beats(self) -> list[Heartbeat]:
        """Returns the ranks' latest reports.

        Trouble in reading them shows as the first one's error.
        """
        beats = [process.beat for process in self.process_table.ranks.values() if process.beat]
        if trouble := self.heartbeats.trouble:
            beats[:1] = [replace(beats[0] if beats else Heartbeat(0), error=trouble)]
        return beats

    def weight_reports(self) -> dict[int, WeightReport]:
        ranks = self.process_table.ranks.items()
        return {rank: p.beat.weights for rank, p in ranks if p.beat and p.beat.weights}

    def waste_reports(self) -> dict[int, WasteReport]:
        """Has an entry for each rank that takes steps, even if that has nothing to report."""
        beats = {rank: p.beat for rank, p in self.process_table.ranks.items() if p.beat}
        return {rank: beat.waste or _NO_WASTE for rank, beat in beats.items() if beat.steps}

    def descendants(self) -> Family:
        """Returns each rank's descendants by its pid, and the job's other processes."""
        parents = self._job_pids()
        descendants: dict[int, list[int]] = {p.pid: [] for p in self.process_table.ranks.values()}
        unowned: list[int] = []
        for pid in parents.keys() - descendants.keys():
            above = parents[pid]
            while above in parents and above not in descendants:
                above = parents[above]
            descendants.get(above, unowned).append(pid)
        return Family(descendants, unowned, parents)

    def _read_meters(self, now: float) -> None:
        read_at = self._proc.read_at(now)
        if read_at is None:
            self._meters = {}
            return
        descendants, unowned, _ = self._family = self.descendants()
        tids = {p.pid: p.beat.probe_tid for p in self.process_table.processes.values() if p.beat}
        moved = sockets.socket_bytes(next((beat.store_port for beat in self.beats()), None))
        for process in self.process_table.ranks.values():
            if process.died_at is None:
                threads = process.beat.threads if process.beat else ()
                # A rank may be waiting for any process of the job, not only for its own children.
                others = descendants[process.pid] + unowned
                meter = self._meters.setdefault(process.pid, ActivityMeter(process.pid, self._proc))
                meter.read(read_at, threads, others, self._libraries_of(process), tids, moved)

    def _sample(
        self,
        now: float,
        rank: int,
        process: Process,
        workers: Sequence[Worker],
        gpus: Sequence[GpuSample],
    ) -> RankSample:
        stat = self._proc.stat(process.pid) if process.died_at is None else None
        # An exit counts only once the process table has seen it, and read the last heartbeat.
        state = State.EXITED if process.died_at is not None else State.SLEEPING
        tracer = self._proc.tracer_name(process.pid) if stat and stat.traced else None
        held_by_py_spy = stat and stat.traced and tracer in (None, "py-spy")
        if stat and stat.state is not State.EXITED and not held_by_py_spy:
            state = stat.state
        sample = RankSample(rank, state, pid=process.pid)
        if beat := process.beat:
            sample = _from_beat(sample, beat, now)
            silent = not sample.fresh and state not in (State.STOPPED, State.EXITED)
            if silent and (process.corrupt or self.heartbeats.is_full()):  # it may be training
                sample = replace(sample, reporting=False, still_s=None, paused=None)
        if tracer not in (None, "py-spy", "strace"):
            sample = replace(sample, paused=f"{tracer} has stopped rank {rank}")
        if process.died_at is not None:
            return self._exited(now, sample, process, workers)
        return self._add_detail(now, sample, process, gpus) if self._level else sample

    def _exited(
        self, now: float, sample: RankSample, process: Process, workers: Sequence[Worker]
    ) -> RankSample:
        code = self.process_table.exit_code(sample.rank, workers)
        threads: tuple[Thread, ...] = ()
        if code != 0:
            dump = self.heartbeats.faulthandler_dump(process.identity)
            threads = stacks.parse_faulthandler(dump or "")
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL, None) and sample.ended_s is None
        return replace(
            sample,
            exit_code=code,
            oom_killed=killed and self._oom_kills.explain(process.died_at or now),
            ended_s=now - (process.died_at or now) if sample.ended_s is None else sample.ended_s,
            threads=threads,
            paused=None,
        )

    def _spy(self, now: float, pid: int, *, native: bool, wanted: bool) -> SpyCache | None:
        if not wanted or not self._proc.local:
            self._spies.pop((pid, native), None)
            return None
        spy = self._spies.setdefault((pid, native), SpyCache(pid, native=native))
        spy.refresh(now)
        if spy.dump and spy.dump.broken:
            self.heartbeats.trouble = spy.dump.error
        return spy

    def _add_detail(
        self, now: float, sample: RankSample, process: Process, gpus: Sequence[GpuSample]
    ) -> RankSample:
        threads = sample.threads
        pid = process.pid
        stopped = sample.state is State.STOPPED
        if spy := self._spy(now, pid, native=False, wanted=not sample.fresh):
            threads = spy.dump.threads if spy.dump else ()
            if spy.runs_python and not stopped and sample.ended_s is None:
                sample = replace(sample, reporting=False, still_s=None)  # the probe has failed
        if sample.fresh or stopped or not sample.reporting or sample.ended_s is not None:
            self._served.pop(pid, None)
        else:
            served = self._served.setdefault(pid, ServedRecorder(self.heartbeats, process.identity))
            sample = served.add_to(now, sample)
        meter = self._meters.get(pid)
        activity, threads = meter.rates(threads) if meter else (None, threads)
        # Any kernel launch can block behind a wedged GPU, and only native frames show that.
        spins = sample.cuda and not stopped and (sample.still_s or 0) >= NATIVE_AFTER_S
        spins = spins and activity is not None and activity.cpu > 0.3
        native = self._spy(now, pid, native=True, wanted=spins and not _computing(sample, gpus))
        if native and native.dump:
            threads = stacks.with_native(threads, native.dump)
        activity = activity and _with_gpu(activity, sample, gpus)
        if activity and sample.distributed and self.rdma_bytes_per_s:
            activity = replace(
                activity, socket_io=(activity.socket_io or 0) + self.rdma_bytes_per_s
            )
        return self._add_wait(now, replace(sample, threads=threads, activity=activity), process)

    def _add_wait(self, now: float, sample: RankSample, process: Process) -> RankSample:
        if not self._proc.local or (_in_distributed(sample) and not sample.init):
            return sample
        pid = process.pid
        beat = process.beat
        reader = self._waits.setdefault(pid, WaitReader(pid, self.heartbeats.has_alarm))
        server = beat.fork_server if beat else None
        return reader.add_to(now, sample, self._family, {*self._libraries_of(process), server})

    def _libraries_of(self, process: Process) -> set[int]:
        """Returns the pids of the processes that libraries have started in that rank."""
        return self._family.with_descendants(
            process.beat.libraries_children if process.beat else ()
        )


def _in_distributed(sample: RankSample) -> bool:
    frames = sample.training_thread.frames if sample.training_thread else ()
    return bool(frames) and "/torch/distributed/" in frames[0].file


def _computing(sample: RankSample, gpus: Sequence[GpuSample]) -> bool | None:
    loads = (gpu.memory_utilization for gpu in gpus if gpu.is_one_of(sample.gpu_uuids))
    known = [load for load in loads if load is not None]
    return max(known) >= GPU_MEMORY_BUSY_PERCENT if known else None


def _with_gpu(activity: Activity, sample: RankSample, gpus: Sequence[GpuSample]) -> Activity:
    loads = (gpu.utilization for gpu in gpus if gpu.is_one_of(sample.gpu_uuids))
    known = [load for load in loads if load is not None]
    busy = any(known) if known else None
    return replace(activity, gpu_busy=busy, gpu_computing=_computing(sample, gpus))


def _since(moment: float | None, now: float) -> float | None:
    return None if moment is None else max(0.0, now - moment)


def _from_beat(sample: RankSample, beat: Heartbeat, now: float) -> RankSample:
    age = max(0.0, now - beat.at)
    limit_s = FRESH_STEADY_S if beat.steady else FRESH_HEARTBEAT_S
    fresh = age < limit_s and sample.state not in (State.STOPPED, State.EXITED)
    detailed = fresh and beat.look > 0
    pause = "taking a snapshot" if beat.rescue and beat.rescue.busy else "in ddpwatch.pause()"
    return RankSample(
        sample.rank,
        sample.state,
        pid=sample.pid,
        reporting=True,
        fresh=fresh,
        steady=fresh and beat.steady,
        idle_s=_since(beat.progress_at, beat.at if fresh and beat.steady else now) or 0.0,
        progress_s=_since(beat.progress_at, now),
        stepped_s=_since(beat.counted_at, now),
        paused=f"rank {sample.rank} is {pause}" if beat.paused else None,
        distributed=beat.distributed,
        timeout_s=beat.timeout_s,
        cuda=beat.cuda,
        gpu_uuids=beat.gpu_uuids,
        world=World(beat.store, beat.rank, beat.world)
        if beat.world and beat.rank is not None
        else None,
        unread=beat.unread,
        steps=beat.steps,
        heartbeats=beat.heartbeats,
        collectives=beat.collectives,
        last_collective=beat.last_collective,
        modules=beat.modules,
        samples=beat.samples,
        wait_samples=beat.wait_samples,
        loader_samples=beat.loader_samples,
        # A silent probe can't get the GIL, so no Python has run since its last report.
        still_s=round(beat.still_s if fresh else age, 3),
        waiting_s=beat.waiting_s if fresh else None,
        ended_s=None if beat.ended_s is None else beat.ended_s + age,
        failure=beat.failure if detailed or beat.ended_s is not None else None,
        position=beat.position,
        threads=beat.threads if fresh else (),
        groups=beat.groups if detailed else None,
        call=beat.call if detailed else None,
        init=beat.init if detailed else None,
        awaited=beat.awaited if detailed else None,
        threads_cut=beat.threads_cut,
        alarm=beat.alarm,
        in_loop=beat.in_loop,
        exit_handler=beat.exit_handler,
        has_more_to_do=beat.has_more_to_do,
    )
