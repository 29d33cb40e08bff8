"""Nodes that die, freeze, are cut off, come and go."""

import json
import signal
import sys

import pytest

from tests.support.harness import DDPWATCH, files_under, wait_for
from tests.support.jobs import IMPATIENT, agreed, blame, ended, job, unharmed

UNTIL_TOLD = job("""
    say(f"world {WORLD} attempt {os.environ['DDPWATCH_ATTEMPT']}")
    stop = torch.zeros(1)
    while not stop:
        train(1)
        time.sleep(0.1)
        stop += os.path.exists("stop")
        dist.all_reduce(stop)
""")


def has_met_the_others(run):
    return any(
        json.loads(path.read_text())["shared_id"] for path in files_under(run.folder, "status.json")
    )


def has_seen_its_rank(launcher):
    status = launcher.ddpwatch("status", "--json")
    status.process.wait(60)
    return any(rank["step"] for rank in json.loads(status.stdout or "{}").get("ranks", ()))


def training(cluster, *flags, **options):
    runs = cluster.torchrun(UNTIL_TOLD, "--max-restarts=1", *flags, **options)
    for run in runs:
        run.await_output("world")
    for run in runs:
        wait_for(lambda run=run: has_met_the_others(run))
    return runs


def states(run):
    return [rank["state"] == "unreachable" for rank in run.incidents()[-1]["ranks"]]


def test_a_killed_node_is_named(cluster):
    runs = training(cluster)
    runs[1].signal_all(signal.SIGKILL)
    verdict = agreed([runs[0], runs[2]], 1)
    assert blame(verdict) == ("crash", "node_unreachable", [1])
    assert states(runs[0]) == [False, True, False]
    assert "can't go on without node 1" in runs[0].incidents()[-1]["outcome"]


def test_a_frozen_node_is_named(cluster):
    runs = training(cluster, *IMPATIENT, nodes=2)
    runs[1].signal_all(signal.SIGSTOP)
    assert blame(ended(runs[0], 124)) == ("stuck", "node_unreachable", [1])
    assert states(runs[0]) == [False, True]


def test_with_the_leader_killed_each_node_saves_its_own(cluster):
    runs = training(cluster)
    runs[0].signal_all(signal.SIGKILL)
    for node in (1, 2):
        verdict = ended(runs[node], 1)
        assert blame(verdict) == ("crash", "node_unreachable", [])
        assert verdict["suspects"] == [0]
        assert "store" in verdict["unseen"]
        assert states(runs[node]) == [rank != node for rank in range(3)]
        assert runs[node].events("store_lost")


def test_a_partition_ends_both_sides_and_restarts_neither(namespaces):
    runs = training(namespaces, *IMPATIENT)
    namespaces.cut(2)
    verdict = agreed(runs[:2], 124)
    assert blame(verdict) == ("stuck", "node_unreachable", [2])
    assert verdict["nodes"] == "node 2 (host2)"
    assert blame(ended(runs[2], 124)) == ("stuck", "node_unreachable", [])
    assert not [run for run in runs if run.events("job_restarting")]


def test_a_network_fault_that_passes_ends_nothing(namespaces):
    runs = training(namespaces, nodes=2)
    namespaces.cut(1)
    assert "host1" in runs[0].await_event("node_unreachable")["message"]
    runs[1].await_event("store_lost")
    namespaces.mend(1)
    runs[0].await_event("node_reachable")
    runs[1].await_event("store_found")
    (runs[0].folder / "stop").touch()
    for run in runs:
        unharmed(run, ranks=1)


def test_a_frozen_watchdog_does_not_end_its_working_ranks(loopback):
    script = job("""
        stop = torch.zeros(1)
        while not stop:
            time.sleep(0.1)
            stop += os.path.exists("save")
            dist.all_reduce(stop)
        while RANK == 1 and not os.path.exists("go"):
            compute(0.1)
        train(1)
    """)
    runs = loopback.torchrun(script, *IMPATIENT, nodes=2)
    runs[1].await_output("trained")
    runs[1].process.send_signal(signal.SIGSTOP)
    runs[0].await_event("node_unreachable")
    (runs[0].folder / "save").touch()
    assert runs[0].await_event("stall_detected")["cause"] == "holdout_unseen"
    runs[1].process.send_signal(signal.SIGCONT)
    # The stall must last until the thawed watchdog has seen it too.
    (status,) = files_under(runs[1].folder, "status.json")
    wait_for(lambda: json.loads(status.read_text())["verdict"])
    (runs[1].folder / "go").touch()
    for run in runs:
        unharmed(run, ranks=1)


@pytest.mark.parametrize("end", [signal.SIGTERM, 9])
def test_an_elastic_job_grows_and_shrinks(loopback, end):
    def start(node):
        meeting = loopback.c10d(node, "1:2", "last_call_timeout=1", "keep_alive_interval=2")
        words = [*DDPWATCH, "torchrun", *meeting, f"--max-restarts={int(end == 9)}"]
        return loopback.start(node, *words, script=UNTIL_TOLD)

    first = start(0)
    first.await_output("world 1 attempt 0")
    second = start(1)
    for run in (first, second):
        run.await_output("world 2 attempt 1")
    wait_for(lambda: has_seen_its_rank(loopback.launch.within("node1")))
    second.signal_all(end) if end == 9 else second.process.send_signal(end)
    first.await_output("world 1 attempt 2")
    (first.folder / "stop").touch()
    first.finish(0)
    ends = [i["verdict"]["cause"] for i in first.incidents() if i["action"] != "report"]
    assert ends == ["node_unreachable"] * (end == 9)
    wait_for(lambda: not second.processes())


def test_where_the_store_outlives_the_leader_another_node_leads(launch, loopback):
    serve = f"store = TCPStore('127.0.0.1', {loopback.port}, is_master=True); print('up'); input()"
    store = launch.command(
        sys.executable, "-uc", f"from torch.distributed import TCPStore; {serve}"
    )
    store.await_output("up")
    words = [*DDPWATCH, "torchrun", *loopback.c10d(1, 2)]
    runs = [loopback.start(node, *words, script=UNTIL_TOLD) for node in range(2)]
    ranks = [int(run.await_output(r"rank (\d) world")[1]) for run in runs]
    first, second = (runs[ranks.index(rank)] for rank in range(2))
    # With no node hosting the store, node 0 leads, and a stall's report shows that it has begun to.
    frozen = second.processes(lambda p: p.environ().get("RANK") == "1")[0]
    frozen.suspend()
    second.await_event("stall_detected")
    assert second.incidents()[-1]["leader"]
    first.signal_all(signal.SIGKILL)
    frozen.resume()
    assert blame(ended(second, 1)) == ("crash", "node_unreachable", [0])
    assert not second.events("store_lost")
