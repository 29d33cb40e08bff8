"""InfiniBand ports, in a constructed sysfs that the watchdog finds at its usual path."""

import contextlib
import sys
import threading

import pytest

from tests.support.harness import DDPWATCH, free_port, wait_for
from tests.support.infiniband import Fabric
from tests.support.jobs import job

SCRIPT = """
    import os, time
    import ddpwatch

    for step in range(10**6):
        ddpwatch.heartbeat()
        time.sleep(0.1)
        print("step", step, flush=True)
        if os.path.exists("fail"):
            raise RuntimeError("ncclRemoteError: A call failed possibly due to a network error")
        if os.path.exists("finish"):
            break
"""


@pytest.fixture
def fabric(tmp_path):
    fabric = Fabric(tmp_path / "infiniband")
    fabric.set("busy")
    fabric.set("never_up", state="1: DOWN")
    fabric.set("unused")
    fabric.set("saturated", link_downed=255)
    return fabric


@contextlib.contextmanager
def traffic(fabric):
    def carry():
        while not over.wait(0.05):
            fabric.carry("busy", 1 << 24)
            fabric.carry("saturated", 1 << 24)

    over = threading.Event()
    (thread := threading.Thread(target=carry)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def start(launch, fabric, script, *flags):
    words = [*DDPWATCH, *flags, "run", "--", sys.executable, launch.script(script)]
    alone = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return launch.command(*fabric.prefix, *words, env=alone)


@pytest.mark.parametrize("ending", ["fail", "finish"])
def test_only_the_busy_port_that_goes_down_is_a_fault(launch, fabric, ending):
    with traffic(fabric):
        run = start(launch, fabric, SCRIPT, "--max-restarts=1")
        run.await_output("step 50")
    fabric.set("unused", state="1: DOWN", link_downed=1)
    fabric.set("busy", state="1: DOWN", link_downed=1)
    run.await_event("link_fault")
    (run.folder / ending).touch()
    run.finish(75 if ending == "fail" else 0)
    assert [event["device"] for event in run.events("link_fault")] == ["busy"]
    assert len(run.events("node_excluded")) == (ending == "fail")
    if ending == "fail":
        assert "port 1 of busy" in run.verdict["link"]


def test_rdma_traffic_counts_as_work(launch, fabric):
    script = job("sys.stdin.readline()")
    with traffic(fabric):
        run = start(launch, fabric, script)
        assert run.await_event("stall_detected")["tier"] == "working"
    wait_for(lambda: run.events("stall_detected")[-1]["tier"] != "working")
    run.type("\n")
    run.finish(0)
