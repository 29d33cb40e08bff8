"""The leader's cost in a large job: `python benchmarks/cluster.py [RANKS ...]`.

The leader is the product's own exchange, judge and reporter, and hosts a real TCPStore. One other
process plays all other nodes, of 8 ranks each, with the product's encrypted messages. Ranks are
constructed: 3 threads, 2 loader workers, 2 groups of 16 operations, and a GPU with 120 readings.
The job is healthy at first. Then one rank calls barrier while the others call all_reduce.
"""

import gc
import json
import multiprocessing
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from torch.distributed import TCPStore

from ddpwatch import __version__
from ddpwatch import model as m
from ddpwatch.cluster import members, packing, straggler_counts
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.keyring import Keyring
from ddpwatch.diagnose.decide.restarts import Restarts
from ddpwatch.diagnose.evidence import node_summary
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import RunIdentity
from ddpwatch.model.nodes import NodeConfig, NodeStatus
from ddpwatch.report import console
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.incidents.reporter import Reporter
from ddpwatch.report.run_folder import RunFolder
from ddpwatch.settings import Settings
from ddpwatch.watchdog.multinode.leader import Leader

PER_NODE, TOKEN, HEALTHY_S = 8, "benchmark", 12.0
TORCH = "/venv/lib/python3.12/site-packages/torch"


def stack(top, depth):
    below = (m.Frame(f"{TORCH}/nn/layer{n}.py", n, "forward", "f(x)") for n in range(depth))
    return (top, *below, m.Frame("/job/train.py", top.line, "<module>", top.code))


def rank_of(number, world, beat, stalled_s=0.0, whole=False):
    sample = m.RankSample(number, m.State.SLEEPING, pid=number, reporting=True, fresh=True)
    sample = replace(sample, distributed=True, steps=beat, collectives=beat, gap_s=0.25)
    sample = replace(sample, samples=50 * beat, wait_samples=10 * beat, gpu_uuids=(str(number),))
    if not stalled_s:
        return sample
    call = "barrier" if number == world - 3 else "all_reduce"
    done = [m.Op(n, "all_reduce", True, 9, "Float", age_s=20 - n + number / 1e5) for n in range(16)]
    last = m.Op(16, call, False, 9, "Float", age_s=stalled_s + number / 1e5, timeout_s=600)
    top = m.Frame(f"{TORCH}/distributed/distributed_c10d.py", len(call), call, f"dist.{call}()")
    idle = m.Thread("idle", stack(m.Frame("/lib/python3.12/threading.py", 1, "wait"), 4))
    first = number - number % PER_NODE
    return replace(
        sample,
        **dict.fromkeys(("idle_s", "quiet_s", "still_s", "waiting_s"), stalled_s),
        phase=m.Phase.COLLECTIVE,
        activity=m.Activity(),
        threads=(m.Thread("MainThread", stack(top, 20), training=True), idle, idle),
        children=tuple(m.Child(n, "pt_data_worker", threads=(idle,)) for n in range(2 * whole)),
        groups=(
            m.Group("0", ((0, world, 1),), True, "nccl", (*done[1:], last)),
            m.Group(f"n{first}", ((first, first + PER_NODE, 1),), False, "nccl", tuple(done)),
        ),
    )


def snapshot_of(index, world, beat, stalled_s=0.0, whole=False):
    numbers = range(index * PER_NODE, (index + 1) * PER_NODE)
    history = tuple(m.GpuPoint(120.0 - n, 60, 1900, False) for n in range(120 * whole))
    gpus = (
        m.GpuSample(n % PER_NODE, f"GPU-{n}", temperature_c=60, history=history) for n in numbers
    )
    ranks = (rank_of(n, world, beat, stalled_s, whole) for n in numbers)
    return members.placed(m.Snapshot(tuple(ranks), tuple(gpus)), index, f"host{index}")


def status_of(index, world, snapshot):
    spans = m.spans_of(rank.rank for rank in snapshot.ranks)
    status = NodeStatus(f"host{index}", __version__, ranks=spans, world=world)
    return replace(
        status,
        summary=node_summary.take(snapshot.ranks),
        counts=straggler_counts.take(snapshot, world),
    )


def other_nodes(port, world, ready, hang, answered_at):
    store, codec = TCPStore("127.0.0.1", port, wait_for_workers=False), Keyring("job", TOKEN).codec
    nodes = range(1, world // PER_NODE)
    stalled, details = {}, {False: {}, True: {}}
    for index in nodes:
        for whole in (False, True):
            snapshot = snapshot_of(index, world, 1, 5.0, whole)
            details[whole][index] = packing.pack(0, snapshot, world)
        stalled[index] = status_of(index, world, snapshot)
    healthy = {index: status_of(index, world, snapshot_of(index, world, 1)) for index in nodes}

    def write(kind, messages):
        for index, message in messages.items():
            key = f"ddpwatch/job/{kind}/{index}"
            store.set(key, codec.seal(key, message))

    gc.freeze()
    ready.set()
    leader, answered = "ddpwatch/job/status/0", None
    for beat in range(1, sys.maxsize):
        command = codec.open(leader, store.get(leader), NodeStatus).command
        ask = command and command.request
        news = ask and ask.number != answered
        if news:
            answered = ask.number
            write(
                "details", {i: replace(d, number=answered) for i, d in details[ask.capture].items()}
            )
        counts = {
            "samples": 50 * beat,
            "wait_samples": 10 * beat,
            "steps": beat,
            "collectives": beat,
        }
        statuses = {
            index: replace(
                status,
                beat=beat,
                answered=answered,
                counts=tuple(replace(each, **counts) for each in status.counts),
            )
            for index, status in (stalled if hang.is_set() else healthy).items()
        }
        write("status", statuses)
        if news:
            answered_at.value = time.monotonic()
        time.sleep(0.5)


class TimedClient(ClusterClient):
    rounds = ()

    def sync(self, store):
        began = time.monotonic()
        rest_s = super().sync(store)
        self.rounds += (time.monotonic() - began,)
        return rest_s


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(world):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    spawn = multiprocessing.get_context("spawn")
    ready, hang, answered_at = spawn.Event(), spawn.Event(), spawn.Value("d")
    server = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    others = spawn.Process(
        target=other_nodes, args=(server.port, world, ready, hang, answered_at), daemon=True
    )
    others.start()
    ready.wait()
    gc.collect()
    before_mb, settings = peak_mb(), Settings()
    config = NodeConfig("127.0.0.1", port, "job", 0, world // PER_NODE, world, hosts_store=True)
    client = TimedClient(config, Keyring("job", TOKEN), NodeStatus("host0", __version__), 0)
    node = SimpleNamespace(clock=SimpleNamespace(), set_detail=lambda *_: None, evidence_at=0.0)
    node.evidence = lambda ask: snapshot_of(0, world, 1, 5.0, whole=True)
    node.bar_rescues = lambda why: None
    node.emit = lambda notice: sys.exit(f"unexpected: {notice.message}")
    leader = Leader(
        SimpleNamespace(settings=settings, signals=Signals()), node, client, alone=False
    )
    ticks, began = [], time.monotonic()
    while not (client.view.state and client.view.state.result):
        node.clock.time = time.monotonic() - began
        if node.clock.time > HEALTHY_S and not hang.is_set():
            healthy_s = max(ticks[8:]) + max(client.rounds[2:])
            typical_s = statistics.median(ticks) + statistics.median(client.rounds)
            hang.set()
        node.snapshot = snapshot_of(0, world, len(ticks), 5.0 * hang.is_set())
        node.ranks, node.summary = node.snapshot.ranks, node_summary.take(node.snapshot.ranks)
        client.post(replace(status_of(0, world, node.snapshot), command=client.status.command))
        if client.leads and client.view.led_s:
            start = time.monotonic()
            proposal = leader.detector.diagnose(leader.summaries(), None)
            leader.tell_followers(leader.detector.verdict)
            if proposal:
                found = proposal.detection
                decision = Restarts(1, settings).decide(found.verdict, found.snapshot)
                leader.commit(replace(proposal, decision=proposal.decision or decision), 1)
            ended_at = time.monotonic()
            ticks.append(ended_at - start)
        time.sleep(0.25)
    verdict, snapshot = found.verdict, found.snapshot
    assert (verdict.culprits, len(verdict.waiting)) == ((world - 3,), world - 1), verdict.summary
    assert all(rank.threads and rank.children for rank in snapshot.ranks)
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        events = EventLog(run.path, RunIdentity(run.id, "leader"), settings)
        reporter = Reporter(run, events, [], lambda *_: None)
        start = time.monotonic()
        reporter.report(found.name, verdict, snapshot, decision, {})
        saved_s = time.monotonic() - start
        reporter.close()
        events.close()
    others.kill()
    client.connection.close()
    lines = console.verdict_lines(verdict)
    return {
        "healthy tick, median (s)": round(typical_s, 3),
        "healthy tick, worst (s)": round(healthy_s, 3),
        "last details written to verdict (s)": round(ended_at - answered_at.value, 2),
        "first stalled status to result (s)": round(ended_at - began - HEALTHY_S, 1),
        "saving the incident (s)": round(saved_s, 2),
        "leader's memory added, peak (MB)": round(peak_mb() - before_mb),
        "printed verdict (lines)": len(lines),
    }


def main():
    if sys.argv[1:2] == ["--one"]:
        return print(json.dumps(measure(int(sys.argv[2]))), flush=True)
    worlds = sys.argv[1:] or ["1024", "16384"]
    command = [sys.executable, __file__, "--one"]
    results = [json.loads(subprocess.check_output([*command, world])) for world in worlds]
    print("| Measure |", " | ".join(f"{int(world):,} ranks" for world in worlds), "|")
    print("|---" * (len(worlds) + 1) + "|")
    for name in results[0]:
        print(f"| {name} |", " | ".join(str(result[name]) for result in results), "|")
    return None


if __name__ == "__main__":
    main()
