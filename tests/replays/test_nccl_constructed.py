"""NCCL's recorders, through the probe's own parser, the diagnosis and the default policy.

Every dump here is constructed from torch's source; no GPU made it. Each healthy job stands beside
a hung one that looks like it.
"""

import itertools
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ddpwatch.diagnose import errors, gpu_health
from ddpwatch.diagnose.alarms import blind_spots
from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.evidence import phases, work
from ddpwatch.model import Activity, Call, Frame, GpuSample, Group, Retry, Tier, Xid, decode
from ddpwatch.observe import stacks
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.observe.observer import Observer
from ddpwatch.observe.spy_cache import SpyCache
from ddpwatch.probe import torch_api
from ddpwatch.probe.hooks.graphs import Graphs
from ddpwatch.probe.recorder import entries
from ddpwatch.probe.recorder.reader import Recorder
from ddpwatch.settings import Settings
from tests.support.harness import wait_for
from tests.support.samples import ENGINE, TORCH, blame, group, line, op, rank, verdict_of, working

C10D = f"{TORCH}/distributed/distributed_c10d.py"
SPINS = Activity(cpu=1.0, native_cpu=1.0, socket_io=115, gpu_busy=True, gpu_computing=False)
RESTS = Activity(socket_io=115, gpu_busy=False, gpu_computing=False)
ITEM = (line(5, "loss.item()"),), SPINS
BARRIER = (Frame(C10D, 1, "barrier", "work.wait()"), line(6, "dist.barrier()")), SPINS
BACKWARD = (ENGINE, line(7, "loss.backward()")), SPINS
SLEEP = (line(8, "time.sleep(90)"),), RESTS
SAVE = (line(9, "torch.save(state, path)"),), replace(RESTS, cpu=0.9, io=5e8)
TIMEOUT_S = 600


def entry(name, seq, done, p2p=0, before_s=0.0, group=("0", 0), numel=8, **more):
    """`before_s` is how long before the stall it was issued."""
    return {
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": seq,
        "p2p_seq_id": p2p,
        "is_p2p": bool(p2p),
        "retired": done,
        "state": "completed" if done else "scheduled",
        "process_group": [group[0], ""],
        "pg_id": group[1],
        "input_sizes": [[numel]],
        "input_dtypes": ["Float"],
        "timeout_ms": TIMEOUT_S * 1000,
        "before_s": before_s,
        **more,
    }


DONE = entry("all_reduce", 10, True, before_s=1)
IN_BARRIER = entry("all_reduce_barrier", 11, False, numel=1)


def world(size, **others):
    return {"0": (list(range(size)), True), **{k: (v, False) for k, v in others.items()}}


def spec(doing, records, status, groups, **more):
    status = {0: status} if isinstance(status, tuple) else status
    return SimpleNamespace(doing=doing, records=records, status=status, groups=groups, more=more)


class Bench:
    def __init__(self, monkeypatch):
        self._patch, self.backend, self.dumps = monkeypatch, "nccl", 0

    def recorder(self, own, stalled_s, graphs=None):
        now_ns = time.time_ns()
        dump = {
            "entries": [
                {**e, "time_created_ns": now_ns - int((e["before_s"] + stalled_s) * 1e9)}
                for e in own.records
            ],
            "pg_status": {
                str(number): {"last_enqueued_collective": a, "last_completed_collective": b}
                for number, (a, b) in own.status.items()
            },
        }

        def recording(_, with_entries):
            self.dumps += with_entries
            return dump

        self._patch.setattr(torch_api, "recorders", lambda: [self.backend])
        self._patch.setattr(torch_api, "recording", recording)
        self._patch.setattr(torch_api, "groups", lambda: own.groups)
        recorder = Recorder(graphs)
        recorder.poll(time.monotonic() - stalled_s)
        return recorder

    def sample(self, number, own, stalled_s):
        recorder, now = self.recorder(own, stalled_s), time.monotonic()
        groups = decode(json.dumps(recorder.groups(now, stalled_s)).encode(), tuple[Group, ...])
        frames, activity = own.doing
        sample = rank(number, *frames, groups=groups, for_s=stalled_s, cuda=True, activity=activity)
        seen = {"collectives": recorder.completed, "waiting_s": recorder.waiting_s(now)}
        sample = replace(sample, timeout_s=TIMEOUT_S, **{**seen, **own.more})
        sample = replace(sample, phase=phases.phase(sample))
        busy = work.doing(sample)
        return replace(sample, worked_s=0.0, quiet_s=0.0, still_s=0.0) if busy else sample

    def follow(self, *specs):
        """The verdicts up to torch's timeout, and when the defaults end the job, if they do."""
        verdicts = []
        for stalled_s in (2, 11, 61, 120, TIMEOUT_S - 5):
            ranks = [self.sample(number, own, stalled_s) for number, own in enumerate(specs)]
            verdicts.append(verdict_of(*ranks))
            if policy.due(verdicts[-1], ranks, Settings(), stalled_s - 0.5) is policy.Due.END:
                return verdicts, stalled_s
        return verdicts, None

    def left_alone(self, *specs, holdouts=()):
        verdicts, ended_s = self.follow(*specs)
        assert ended_s is None
        assert {verdict.culprits for verdict in verdicts} == {holdouts}
        assert Tier.DEADLOCK not in {verdict.tier for verdict in verdicts}
        return verdicts[-1]

    def ended(self, *specs):
        verdicts, ended_s = self.follow(*specs)
        return ended_s, verdicts[-1].cause, verdicts[-1].culprits


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


def beside_a_barrier(records, first):
    waiter = spec(BARRIER, [*records, IN_BARRIER], (11, 10), world(3))
    return first, waiter, waiter


def uneven(closer, before_s):
    parts = [entry("_broadcast_oop", 10, False, before_s=before_s)] * 3
    return [*parts, entry(closer, 10, True, before_s=before_s)]


def captured(before_s):
    names = ("send 0->1", "recv 0<-2")
    return [*(entry(name, 9, False, p2p=1, before_s=before_s) for name in names), DONE]


NEVER_RETIRE = {
    "an uneven all_gather": uneven("ALLGATHER_coalesced", 1),
    "an uneven reduce_scatter, 11 min ago": uneven("REDUCE_SCATTER_coalesced", 660),
    "a batch captured in a graph just now": captured(1),
    "a batch captured 15 min ago": captured(900),
}


@pytest.mark.parametrize("records", NEVER_RETIRE.values(), ids=NEVER_RETIRE)
def test_entries_that_never_retire(bench, records):
    for doing in (SAVE, SLEEP):
        holdout = spec(doing, records, (10, 10), world(3))
        bench.left_alone(*beside_a_barrier(records, holdout), holdouts=(0,))
    odd = spec(BACKWARD, [*records, entry("all_reduce", 11, False)], (11, 10), world(3))
    assert bench.ended(*beside_a_barrier(records, odd)) == (2, "collective_mismatch", (0,))


def test_a_group_with_engines_outside_the_job(bench):
    def job(name, held):
        records = [DONE, entry("broadcast", 4, False, group=(name, 1))]
        groups = world(3, **{name: [0, 1, 2]})
        waiter = spec(BARRIER, [DONE, IN_BARRIER], (11, 10), groups if held else world(3))
        return spec(ITEM, records, {0: (10, 10), 1: (4, 3)}, groups), waiter, waiter

    assert bench.left_alone(*job("update_weights", held=False)).cause == "holdout_unseen"
    assert bench.ended(*job("update_weights", held=True)) == (2, "wait_cycle", (0,))


def batch(names):
    return [DONE, *(entry(name, 10, False, p2p=1) for name in (*names, "coalesced"))]


def test_a_batch_of_any_size(bench):
    def exchange(n):
        peers = [peer for peer in range(40) if peer != n]
        names = [f"send {n}->{peer}" for peer in peers] + [f"recv {n}<-{peer}" for peer in peers]
        return spec(ITEM, batch(names), (1, 10), world(40))

    def pair(*calls):
        names = [[call.format(n, 1 - n) for call in calls for _ in range(40)] for n in (0, 1)]
        return [spec(ITEM, batch(own), (1, 10), world(2)) for own in names]

    busy = spec(SAVE, [DONE], (10, 10), world(40))
    bench.left_alone(*map(exchange, range(39)), busy, holdouts=(39,))
    bench.left_alone(*pair("send {}->{}", "recv {}<-{}"))
    assert bench.ended(*pair("send {}->{}")) == (2, "wait_cycle", ())


def test_a_list_that_was_cut_proves_nothing(bench, monkeypatch):
    specs = [
        spec(ITEM, batch([f"send {n}->{1 - n}", f"recv {n}<-{1 - n}"]), (1, 10), world(2))
        for n in (0, 1)
    ]
    monkeypatch.setattr(entries, "KEPT_TRANSFERS", 1)
    bench.left_alone(*specs)


def test_equal_counters_beside_a_pending_receive(bench):
    def stages(first):
        middle = [DONE, entry("recv 1<-0", 10, False, p2p=5), entry("send 1->2", 10, True, p2p=6)]
        last = [DONE, entry("recv 2<-1", 10, False, p2p=7)]
        return first, spec(ITEM, middle, (6, 6), world(3)), spec(ITEM, last, (7, 6), world(3))

    bench.left_alone(*stages(spec(SAVE, [DONE], (10, 10), world(3))), holdouts=(0,))
    closing = spec(ITEM, [DONE, entry("recv 0<-2", 10, False, p2p=1)], (1, 10), world(3))
    assert bench.ended(*stages(closing)) == (2, "wait_cycle", ())


def test_a_wait_in_a_kernel_that_leaves_no_entry(bench):
    waiter = spec(ITEM, [DONE, entry("all_reduce", 11, False)], (11, 10), world(3))
    unrecorded = spec(ITEM, [DONE], (10, 10), world(3))
    bench.left_alone(spec(SLEEP, [DONE], (10, 10), world(3)), unrecorded, waiter, holdouts=(0,))
    assert bench.ended(waiter, unrecorded, waiter) == (61, "stuck_on_device", (1,))


def test_nccl2_has_its_own_names_and_counters(bench):
    bench.backend = "nccl2"
    reducing = spec(BACKWARD, [DONE, entry("all_reduce", 11, False)], (14, 13), world(3))
    odd = spec(BARRIER, [DONE, entry("barrier", 11, False, numel=0)], (14, 13), world(3))
    assert bench.ended(reducing, odd, reducing) == (2, "collective_mismatch", (1,))
    bench.left_alone(reducing, spec(SLEEP, [DONE], (13, 13), world(3)), reducing, holdouts=(1,))
    anyone = spec(ITEM, [DONE, entry("recv 0<-?", 10, False, p2p=1)], (14, 13), world(2))
    bench.left_alone(anyone, spec(SAVE, [DONE], (13, 13), world(2)), holdouts=(1,))
    back = spec(ITEM, [DONE, entry("recv 1<-0", 10, False, p2p=1)], (14, 13), world(2))
    assert bench.ended(anyone, back) == (2, "wait_cycle", ())
    assert "ENABLE_TIMING" not in bench.follow(reducing, reducing, reducing)[0][-1].advice


def test_a_proxy_thread_is_no_work_but_more_native_threads_are(bench):
    def holdout(cores):
        doing = SLEEP[0], replace(RESTS, native_cpu=cores)
        return bench.follow(spec(doing, [], {}, world(2)), spec(ITEM, [], {}, world(2)))[0][-1]

    assert (holdout(1.0).tier, holdout(4.0).tier) == (Tier.SILENT, Tier.WORKING)


def test_under_blocking_wait_nothing_is_dumped_nobody_is_blamed_and_that_is_said(
    bench, monkeypatch
):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    reducing = spec(BACKWARD, [entry("all_reduce", 11, False)], (-1, -1), world(3))
    bench.left_alone(reducing, spec(BARRIER, [IN_BARRIER], (-1, -1), world(3)), reducing)
    assert bench.dumps == 0
    assert "BLOCKING_WAIT" in bench.recorder(reducing, 2).known.unread["nccl"]


def test_a_whole_step_in_one_graph(bench):
    replay = (Frame(f"{TORCH}/cuda/graphs.py", 1, "replay", "super().replay()"), line(3))
    computing = spec((replay, replace(SPINS, gpu_computing=True)), [DONE], (10, 10), world(2))
    assert bench.left_alone(computing, computing, holdouts=(0, 1)).tier is Tier.WORKING
    hung = spec((replay, SPINS), [DONE], (10, 10), world(2))
    assert bench.ended(hung, hung) == (61, "stuck_on_device", ())


def test_replays_are_counted_and_no_entry_is_dumped_during_a_capture(bench, monkeypatch):
    class Graph:
        capture_begin = capture_end = replay = lambda self: "torch's"

    replays, graphs, graph = [], Graphs(), Graph()
    monkeypatch.setattr(torch_api, "graph_class", lambda *_: Graph)
    graphs.install("", "", lambda: replays.append(1), int)
    assert graph.capture_begin() == "torch's"
    own = spec(SLEEP, [DONE, entry("send 0->1", 10, False, p2p=1)], (10, 10), world(2))
    recorder = bench.recorder(own, 0, graphs)
    assert (recorder.groups(time.monotonic(), 5)[0]["ops"], bench.dumps) == (None, 0)
    graph.capture_end()
    assert [op["done"] for op in recorder.groups(time.monotonic(), 5)[0]["ops"]] == [True]
    assert (graph.replay(), replays) == ("torch's", [1])


@pytest.mark.parametrize("function", ["cudaStreamSynchronize", "hipStreamSynchronize"])
def test_a_kernel_that_never_ends_is_ended_only_on_readings(function):
    def outcome(activity):
        sample = rank(0, line(5, "loss.item()"), cuda=True, for_s=61, activity=activity)
        sample = replace(sample, threads=(replace(sample.threads[0], native=(function,)),))
        verdict = verdict_of(sample)
        return verdict.cause, policy.due(verdict, [sample], Settings(), 60)

    assert outcome(SPINS) == ("stuck_on_device", policy.Due.END)
    assert outcome(Activity(cpu=1.0)) == ("stuck_on_device", policy.Due.REPORT)


def test_a_wait_is_known_on_any_line_unless_named_native_frames_deny_it():
    def outcome(*native):
        pending = [group(range(2), op(11), backend="nccl2")]
        ranks = [
            rank(n, line(5, "kernel(x)"), cuda=True, for_s=61, activity=SPINS, groups=pending)
            for n in range(2)
        ]
        ranks = [replace(r, threads=(replace(r.threads[0], native=native),)) for r in ranks]
        ranks = [replace(r, phase=phases.phase(r)) for r in ranks]
        ranks = [replace(r, worked_s=0.0, quiet_s=0.0) if work.doing(r) else r for r in ranks]
        verdict = verdict_of(*ranks)
        return verdict.tier, policy.due(verdict, ranks, Settings(), 60) is policy.Due.END

    assert outcome() == outcome("sched_yield", "(unnamed) in ?") == (Tier.STUCK, True)
    assert outcome("dgemm_kernel") == (Tier.WORKING, False)


def test_a_wait_that_the_last_member_has_just_finished_has_not_lasted():
    waiter = rank(0, *BARRIER[0], for_s=900, groups=[group(range(2), op(11))])
    late = working(rank(1, groups=[group(range(2), op(11, done=True))], for_s=0.2))
    verdict = verdict_of(waiter, late)
    assert not policy.due(verdict, [waiter, late], Settings(hang_timeout_s=60), 1)


def test_a_load_of_zero_counts_only_once_the_gpu_has_shown_more(tmp_path):
    observer = Observer(Heartbeats(tmp_path), dict)
    idle = GpuSample(0, "GPU-0", utilization=0, memory_utilization=0)
    assert observer.trusted([idle]) == []
    observer.trusted([replace(idle, utilization=40)])
    assert observer.trusted([idle]) == [idle]


def test_a_failed_native_dump_is_tried_again_and_a_good_one_is_kept(monkeypatch):
    dumps = [stacks.Dump(rank(0).threads), stacks.Dump(error="failed to unwind")]
    monkeypatch.setattr(stacks, "spy", lambda *_, **__: dumps.pop())
    cache, clock = SpyCache(1, native=True), itertools.count(step=100)
    wait_for(lambda: cache.refresh(next(clock)) or (cache.dump and cache.dump.threads))
    task = cache._task
    cache.refresh(next(clock))
    assert cache._task is task


def test_cuda_ranks_without_readings_are_named():
    ranks = [rank(n, cuda=True, gpu_uuids=(str(n),)) for n in (0, 1)]
    read = [GpuSample(n, f"GPU-{n}", memory_utilization=0) for n in (0, 1)]
    assert blind_spots.unread_gpus(ranks, read) is None
    assert blind_spots.unread_gpus([rank(0)], []) is None
    assert "of ranks 0, 1," in blind_spots.unread_gpus(ranks, []).message
    assert "of rank 1," in blind_spots.unread_gpus(ranks, [read[0], GpuSample(1, "GPU-1")]).message


def test_an_eager_new_group_waits_for_other_ranks_too(bench):
    frames = Frame(C10D, 1, "_new_group_with_tag", "x()"), line(3, "dist.new_group([0, 1])")
    call = Call("new_group", "1", ((0, 2, 1),), timeout_s=TIMEOUT_S)
    member = spec((frames, RESTS), [DONE], (10, 10), world(3), call=call)
    verdict = bench.left_alone(
        member, member, spec(SAVE, [DONE], (10, 10), world(3)), holdouts=(2,)
    )
    assert "firewall" not in verdict.advice
    assert bench.follow(member, member, member)[0][-1].cause == "connection_blocked"


def test_siblings_that_share_a_name(bench):
    def member(name, members):
        records = [DONE, entry(name, 3, False, group=("1", 1))]
        return spec(ITEM, records, {0: (10, 10), 1: (3, 2)}, world(4, **{"1": members}))

    busy = [spec(SAVE, [DONE], (10, 10), world(4, **{"1": m})) for m in ([0, 1], [2, 3])]
    left, right = member("all_reduce", [0, 1]), member("broadcast", [2, 3])
    bench.left_alone(left, busy[0], right, busy[1], holdouts=(1, 3))
    assert (
        bench.ended(left, member("broadcast", [0, 1]), right, busy[1])[1] == "collective_mismatch"
    )


def test_timing_is_advised_with_its_caveat(bench):
    joined = spec(ITEM, [DONE, entry("all_reduce", 11, False)], (11, 10), world(2))
    verdicts, ended_s = bench.follow(joined, joined)
    assert (ended_s, blame(verdicts[-1])) == (61, (Tier.STUCK, (), ()))
    assert all(name in verdicts[-1].advice for name in ("ENABLE_TIMING", "MAX_CONNECTIONS=1"))


def test_an_entry_that_left_the_ring_is_not_one_that_was_never_issued(bench):
    def job(issued):
        """Rank 0 is a broadcast's root, has gone on, and has filled its ring from another group."""
        groups = world(2, **{"1": [0, 1]})
        ahead = [entry("all_reduce", 5000, False, group=("1", 1), record_id=4999)]
        behind = [
            DONE,
            entry("broadcast", 11, False),
            entry("all_reduce", 4999, True, group=("1", 1)),
        ]
        return (
            spec(ITEM, ahead, {0: (issued, issued), 1: (5000, 4999)}, groups),
            spec(ITEM, behind, {0: (11, 10), 1: (4999, 4999)}, groups),
        )

    bench.left_alone(*job(11))
    assert bench.ended(*job(10)) == (2, "wait_cycle", ())


@pytest.mark.parametrize(
    ("message", "cause", "retry", "victim"),
    [
        (
            "CUDA error: Invalid access of peer GPU memory over nvlink",
            "cuda_execution",
            Retry.MAYBE,
            False,
        ),
        (
            "ncclSystemError: Error while creating shared memory segment",
            "shared_memory",
            Retry.NO,
            False,
        ),
        (
            "ncclSystemError: Call to ibv_reg_mr failed with error Cannot allocate memory",
            "locked_memory",
            Retry.NO,
            False,
        ),
        ("HIP out of memory. Tried to allocate 2.00 GiB", "gpu_out_of_memory", Retry.NO, False),
        ("NCCL operation timed out", "collective_timeout", Retry.MAYBE, True),
    ],
)
def test_messages(message, cause, retry, victim):
    kind = errors.classify(message)
    assert (kind.cause, kind.retry, kind.symptom) == (cause, retry, victim)


@pytest.mark.parametrize("code", range(144, 151))
def test_an_nvlink_xid_breaks_a_gpu_only_in_its_fatal_form(code):
    unfit = [gpu_health.unfit([GpuSample(0, xids=(Xid(code, 0, f),))]) for f in (True, False, None)]
    assert list(map(bool, unfit)) == [True, False, False]


def test_the_catalogues_other_actions():
    assert gpu_health.unfit([GpuSample(0, xids=(Xid(151),))])
    assert not gpu_health.unfit([GpuSample(0, xids=(Xid(94),))])
    assert 94 not in gpu_health.SILENT_XIDS
    assert {
        37,
        38,
        44,
        66,
        67,
        106,
        107,
        137,
        141,
        152,
        153,
        157,
        160,
        161,
    } <= gpu_health.SILENT_XIDS


def test_what_an_earlier_world_left_unretired_is_not_the_new_ones(bench):
    bench.backend = "nccl2"
    own = spec(SLEEP, [entry("all_reduce", 1, False)], (0, -1), world(2))
    recorder = bench.recorder(own, 5)
    assert recorder.groups(time.monotonic(), 5)[0]["ops"]
    recorder = bench.recorder(own, 5)
    for _ in range(2):
        recorder.begin_world()
    assert recorder.groups(time.monotonic(), 5)[0]["ops"] == []
    assert recorder.waiting_s(time.monotonic()) is None
