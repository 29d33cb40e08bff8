"""Real agents, one for each node, with nothing between them but torch's store."""

import re
import signal
import sys

import pytest

from tests.support.harness import DDPWATCH, free_port
from tests.support.jobs import IMPATIENT, agreed, blame, job, marked, unharmed
from tests.support.nvml import StandIn, uuid_of
from tests.support.pods import TORCHRUN, Pod, finished

LAST_ONE_SLEEPS = job("""
    if RANK == WORLD - 1:
        time.sleep(600)  # here
    train(1)
""")
MISMATCH = job("""
    if RANK == 1:
        dist.barrier()  # here
    train(1)
""")


def test_a_remote_culprit_is_named_with_every_stack(cluster):
    runs = cluster.torchrun(LAST_ONE_SLEEPS, *IMPATIENT, nodes=2, ranks=2)
    verdict = agreed(runs, 124)
    assert blame(verdict) == ("silent", "holdout_blocked", [3])
    assert verdict["waiting"] == [0, 1, 2]
    assert marked(verdict)
    host = runs[1].events()[0]["node"]
    assert verdict["nodes"] == f"node 1 ({host})"
    whole, part = (run.incidents()[-1]["ranks"] for run in runs)
    assert [(rank["rank"], rank["node"]) for rank in whole] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert whole[3]["host"] == host
    assert [(rank["rank"], rank["threads"]) for rank in part] == [
        (rank["rank"], rank["threads"]) for rank in whole[2:]
    ]
    assert [len(run.events("hang_detected")) for run in runs] == [1, 1]
    assert not [run.events("store_lost") for run in runs if run.events("store_lost")]


def test_a_deadlock_across_nodes_is_proved(cluster):
    verdict = agreed(cluster.torchrun(MISMATCH, rendezvous="c10d"), 124)
    assert (verdict["tier"], verdict["cause"]) == ("deadlock", "collective_mismatch")
    assert verdict["culprits"] == [1]
    assert marked(verdict)


def test_a_long_checkpoint_on_another_node_survives(cluster):
    script = job("""
        if RANK == 1:
            end = time.monotonic() + 8
            while time.monotonic() < end:
                torch.save(torch.zeros(100_000), "checkpoint.pt")
                time.sleep(0.05)
        train(1)
        if RANK == 1:
            compute(6)  # long after the leader's own rank has exited
    """)
    for run in cluster.torchrun(script, *IMPATIENT, nodes=2):
        unharmed(run, ranks=1)
        assert [e["event"] for e in run.events() if e["event"].startswith(("node", "store"))] == []


def test_the_stores_node_is_the_last_to_go(loopback):
    # What a rank leaves running holds its node up for a second after the job has succeeded.
    script = """
        import os, subprocess
        if os.path.basename(os.getcwd()) == "node1":
            subprocess.Popen(["sleep", "600"])
    """
    for run in loopback.torchrun(script, nodes=2, rendezvous="c10d"):
        assert not re.search("failed to shutdown|(send|recv)\\w+ failed", run.finish(0).stderr)


def test_a_remote_crash_is_blamed_and_not_its_victims(loopback):
    script = job("""
        if RANK == 1:
            raise ValueError("bad batch")  # here
        train(1)
    """)
    runs = loopback.torchrun(script, "--max-restarts=1", nodes=2)
    verdict = agreed(runs, 1)
    assert blame(verdict) == ("crash", "exception", [1])
    assert marked(verdict)
    for run in runs:
        assert [incident["action"] for incident in run.incidents()] == ["restart", "kill"]


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
@pytest.mark.parametrize("restarts", [2, 10])
def test_restarts_in_a_row_share_one_count(cluster, rendezvous, restarts):
    script = job(f"""
        attempt = int(os.environ["DDPWATCH_ATTEMPT"])
        say(f"attempt {{attempt}} {{os.environ['TORCHELASTIC_RESTART_COUNT']}}")
        train(attempt)
        if attempt < {restarts} and RANK == attempt % WORLD:
            os._exit(3) if attempt % 2 else dist.barrier()
        train(1)
    """)
    nodes = 3 if restarts > 2 else 2
    flags = [f"--max-restarts={restarts}"]
    for run in cluster.torchrun(script, *flags, nodes=nodes, rendezvous=rendezvous):
        run.finish(0, limit=600)
        said = [line.split()[3:] for line in run.stdout.splitlines() if "attempt" in line]
        assert said == [[str(attempt)] * 2 for attempt in range(restarts + 1)]
        assert [incident["action"] for incident in run.incidents()] == ["restart"] * restarts
        assert not run.processes()


def test_a_signal_to_every_node_is_no_incident(loopback):
    script = job("""
        def save(*_):
            time.sleep(2 * RANK)
            say("saved")
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
        say("ready")
        time.sleep(600)
    """)
    runs = loopback.torchrun(script, "--max-restarts=1", nodes=2)
    for run in runs:
        run.await_output("ready")
    for run in runs:
        run.process.send_signal(signal.SIGTERM)
    for run in runs:
        assert "saved" in run.finish(143).stdout
        assert not run.events("rank_crashed") + run.events("job_restarting")


@pytest.mark.parametrize("stranger", ["plain torchrun", "DDPWATCH_TOKEN"])
def test_a_node_that_is_not_ours_gets_a_warning_and_no_verdict(loopback, stranger):
    script = job("""
        while RANK == 1 and not os.path.exists("go"):
            compute(0.1)
        train(1)
    """)
    ours = [*DDPWATCH, *IMPATIENT, "torchrun"]
    other = TORCHRUN if stranger == "plain torchrun" else ours
    runs = [
        loopback.start(
            0, *ours, *loopback.static(0, 2), script=script, env={"DDPWATCH_TOKEN": "s"}
        ),
        loopback.start(1, *other, *loopback.static(1, 2), script=script),
    ]
    warning = runs[0].await_event("node_unwatched")["message"]
    assert "rank 1" in warning
    assert stranger in warning
    stall = runs[0].await_event("stall_detected")
    assert (stall["cause"], stall["culprits"], stall["suspects"]) == ("holdout_unseen", [], [])
    (runs[1].folder / "go").touch()
    unharmed(runs[0], ranks=1)
    assert "finished" in runs[1].finish(0).stdout and not runs[1].events("hang_detected")


def test_a_side_job_that_trains_and_fails_is_not_the_next_nodes_rank(loopback):
    script = job("""
        side_job = "import ddpwatch, time; ddpwatch.heartbeat(); time.sleep(3); 1 / 0"
        if RANK == 0:
            assert subprocess.run([sys.executable, "-c", side_job]).returncode == 1
        time.sleep(7 * RANK + 3)
        train(1)
    """)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": loopback.port, "WORLD_SIZE": 2}
    words = [*DDPWATCH, "run", "--", sys.executable]
    runs = [loopback.start(n, *words, script=script, env={**env, "RANK": n}) for n in range(2)]
    for run in runs:
        unharmed(run, ranks=1)
        assert run.events("job_finished")[0]["watched_ranks"] == 1


@pytest.mark.starts_early
def test_a_node_that_loses_only_our_store_leaves_its_waiting_rank_alone(namespaces):
    script = job("""
        while RANK == 0 and not os.path.exists("cut"):
            ddpwatch.heartbeat()
            time.sleep(0.1)
        end = time.monotonic() + 80 * (RANK == 0)
        while time.monotonic() < end:  # work in bursts, which leaves the cores to other tests
            compute(0.02)
            time.sleep(0.1)
        train(1)
    """)
    env = {"MASTER_ADDR": namespaces.address(0), "MASTER_PORT": 29500, "WORLD_SIZE": 2}
    words = [*DDPWATCH, "run", "--", sys.executable]
    script = "import ddpwatch\n" + script
    runs = [namespaces.start(n, *words, script=script, env={**env, "RANK": n}) for n in range(2)]
    runs[1].await_output("trained")
    for side in ("dport", "sport"):
        namespaces.cut(1, f"tcp {side} 29637")
    (runs[0].folder / "cut").touch()
    runs[1].await_event("store_lost")
    unharmed(runs[1], ranks=1, pause_s=70)
    unharmed(runs[0], ranks=1)


def test_run_joins_through_the_usual_variables_and_restarts(loopback):
    script = job("""
        if RANK == 1 and os.environ["DDPWATCH_ATTEMPT"] == "0":
            time.sleep(600)
        train(1)
    """)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": loopback.port, "WORLD_SIZE": 2}
    env |= {"DDPWATCH_STORE": f"127.0.0.1:{free_port()}", "DDPWATCH_TOKEN": "secret"}
    words = [*DDPWATCH, *IMPATIENT, "--max-restarts=1", "run", "--", sys.executable]
    runs = [loopback.start(n, *words, script=script, env={**env, "RANK": n}) for n in range(2)]
    for run in runs:
        run.finish(0)
        assert blame(run.verdict) == ("silent", "holdout_blocked", [1])
        assert run.stdout.count("trained") == 2


def test_run_learns_of_other_nodes_from_its_ranks(namespaces):
    runs = [
        namespaces.start(
            n, *DDPWATCH, "run", "--", *TORCHRUN, *namespaces.static(n, 3), script=MISMATCH
        )
        for n in range(3)
    ]
    assert blame(agreed(runs, 124)) == ("deadlock", "collective_mismatch", [1])


def test_two_sidecars_agree_and_leave_the_healthy_restart_alone(launch, loopback):
    pods = [Pod(launch, f"pod{node}") for node in range(2)]
    store = f"--store=127.0.0.1:{free_port()}"
    sidecars = [pod.sidecar(*IMPATIENT, store) for pod in pods]
    for node, pod in enumerate(pods):
        pod.torchrun(LAST_ONE_SLEEPS, *loopback.static(node, 2), ranks=1)
    for pod, sidecar in zip(pods, sidecars, strict=True):
        assert finished(sidecar) == 124
        assert blame(sidecar.verdict) == ("silent", "holdout_blocked", [1])
        assert "rank 1 is standing still" in pod.termination_log.read_text()
    assert marked(sidecars[0].verdict)

    script = job("compute(7 * RANK)\ntrain(1)")
    again = [pod.torchrun(script, *loopback.static(n, 2), ranks=1) for n, pod in enumerate(pods)]
    for trainer, sidecar in zip(again, sidecars, strict=True):
        assert "finished" in trainer.finish(0).stdout
        assert finished(sidecar, attempt=1) == 0
        assert [i["attempt"] for i in sidecar.incidents() if i["action"] != "report"] == [0]
        assert not sidecar.events("watchdog_error")
        sidecar.process.terminate()
        sidecar.finish(143)


def test_a_pause_on_one_node_holds_all_and_its_broken_gpu_ends_all(launch, loopback):
    script = """
        import os, time
        import ddpwatch

        ddpwatch.heartbeat()
        if os.environ["RANK"] == "1":
            with ddpwatch.pause():
                input()
            raise RuntimeError("CUDA error: unspecified launch failure")
        time.sleep(600)
    """
    machine = StandIn(launch.folder)
    runs = [
        loopback.start(n, *DDPWATCH, "torchrun", "--max-restarts=1", *loopback.static(n, 2),
                       script=script, env=machine.env if n else None)
        for n in range(2)
    ]  # fmt: skip
    assert "rank 1" in runs[0].await_event("job_paused")["message"]
    machine.xid(1, 79)
    runs[1].await_event("gpu_fault")
    runs[1].type("\n")
    verdict = agreed(runs, 75)
    assert f"GPU 1 of {runs[1].events()[0]['node']} reported Xid 79" in verdict["gpu"]
    (gpu,) = (gpu for gpu in runs[0].incidents()[-1]["gpus"] if gpu["uuid"] == uuid_of(1))
    assert gpu["history"]
