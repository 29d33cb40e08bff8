"""Spares, and the search for a bad node. Each exclusion has a sound job that looks like it."""

import signal

import pytest

from tests.support import nvml, spares
from tests.support.harness import wait_for
from tests.support.jobs import job
from tests.support.nvml import StandIn
from tests.support.rescued import results
from tests.support.spares import everywhere, go, start_agent, start_with_spare

RESTARTS = "--max-restarts=4"
BAD = {"BAD_NODE": "1"}


def assert_finished(runs, cluster):
    for run in runs:
        run.finish(0)
        assert not run.processes()
    assert results(*runs) == spares.undisturbed(cluster)
    for name in ("watchdog_error", "probe_error", "restart_from_scratch", "rescue_kept"):
        assert not everywhere(runs, name)


@pytest.mark.parametrize("bad", [1, 0], ids=["a plain node", "the store's host"])
def test_a_node_that_keeps_failing_is_replaced(cluster, bad):
    runs = start_with_spare(cluster, RESTARTS, envs=[BAD if n == bad else None for n in range(3)])
    go(cluster)
    assert_finished(runs, cluster)
    (excluded,) = everywhere(runs, "node_excluded")
    assert excluded["host"] == runs[bad].events()[0]["node"]
    assert [event["excluded"] for event in runs[bad].events("node_waiting")] == [True]
    assert not results(runs[bad])
    assert len(everywhere(runs, "ranks_moved")) == 1


@pytest.mark.parametrize("failure", ["os.kill(os.getpid(), 9)", "raise OSError('a bad read')"])
def test_agents_that_start_together_leave_out_a_node_that_fails_at_one_step(loopback, failure):
    """Whichever node is first given rank 1 is the bad one. The script keeps no state."""
    script = job(f"""
        if RANK == 1 and os.environ["DDPWATCH_ATTEMPT"] == "0":
            open("bad", "w").close()
            while not os.path.exists("../go"):
                compute(0.1)
        if os.path.exists("bad"):
            {failure}
        train(1)
    """)
    runs = loopback.torchrun(script, RESTARTS, "--nnodes=2", rendezvous="c10d")
    wait_for(lambda: everywhere(runs, "spares_changed"))
    go(loopback)
    assert "".join(run.finish(0).stdout for run in runs).count("finished") == 2
    assert len(everywhere(runs, "node_excluded")) == 1
    (bad,) = (run for run in runs if (run.folder / "bad").exists())
    assert bad.events("node_waiting")[0]["excluded"]


@pytest.mark.parametrize("rank", [1, 0])
def test_a_fault_that_follows_its_rank_excludes_nobody(loopback, rank):
    runs = start_with_spare(loopback, RESTARTS, envs=[{"BAD_RANK": rank}] * 3)
    go(loopback)
    for run in runs:
        run.finish(1)
    assert not everywhere(runs, "node_excluded")
    assert len(everywhere(runs, "fault_followed_ranks")) == 1
    assert not runs[2].events("job_started")


def test_a_spare_takes_the_place_of_a_lost_node(loopback):
    runs = start_with_spare(loopback, "--max-restarts=1")
    runs[1].signal_all(signal.SIGKILL)
    go(loopback)
    assert_finished([runs[0], runs[2]], loopback)
    assert not everywhere(runs, "node_excluded")


def test_a_spare_displaces_nobody_and_ends_with_the_job(loopback):
    runs = start_with_spare(loopback, "--max-restarts=1")
    runs[1].processes(lambda p: "RANK" in p.environ())[0].kill()
    go(loopback)
    assert_finished(runs, loopback)
    assert [len(run.events("job_started")) for run in runs] == [2, 2, 0]
    assert not everywhere(runs, "node_excluded") + everywhere(runs, "ranks_moved")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["leaves", "dies"])
def test_the_job_does_not_miss_a_spare_that_goes(loopback, number):
    runs = start_with_spare(loopback, "--max-restarts=1")
    runs[2].process.send_signal(number)
    runs[2].process.wait(60)
    runs[1].processes(lambda p: "RANK" in p.environ())[0].kill()
    go(loopback)
    assert_finished(runs[:2], loopback)


def test_a_broken_gpu_excludes_its_node_at_once(loopback, tmp_path):
    machine = StandIn(tmp_path, count=1)
    runs = start_with_spare(loopback, "--max-restarts=1", envs=[None, machine.env, None])
    machine.set(0, error=nvml.LOST)
    runs[1].await_event("gpu_fault")
    (runs[1].folder / "broken").touch()
    go(loopback)
    assert_finished(runs, loopback)
    (excluded,) = everywhere(runs, "node_excluded")
    assert "is lost" in excluded["reason"]
    assert "attempt 1" in runs[2].stdout
    assert everywhere(runs, "rescue_loaded")


def test_an_elastic_job_goes_on_without_its_bad_node(loopback, tmp_path):
    machine = StandIn(tmp_path, count=1)
    options = {"nodes": "1:2"}
    runs = [start_agent(loopback, 0, "--max-restarts=1", **options)]
    runs.append(start_agent(loopback, 1, "--max-restarts=1", env=machine.env, **options))
    runs[1].await_output("saved")
    machine.set(0, error=nvml.LOST)
    runs[1].await_event("gpu_fault")
    (runs[1].folder / "broken").touch()
    go(loopback)
    for run in runs:
        run.finish(0)
    assert (len(results(runs[0])), results(runs[1])) == (1, [])
    assert len(everywhere(runs, "node_excluded")) == 1
    assert len(runs[1].events("job_started")) == 1
