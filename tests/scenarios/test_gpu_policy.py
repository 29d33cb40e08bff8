"""What the watchdog does about GPUs, with the stand-in library and scripts that need no torch."""

import pytest

from tests.support import nvml
from tests.support.nvml import StandIn, uuid_of

# It makes progress until it is told how to go on. A later attempt succeeds.
SCRIPT = """
    import select, sys, time
    import ddpwatch

    print("attempt", ddpwatch.attempt(), flush=True)
    if ddpwatch.attempt():
        sys.exit()
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        ddpwatch.heartbeat()
    order = input()
    if order == "hang":
        time.sleep(600)
    if order == "crash":
        raise RuntimeError("CUDA error: unspecified launch failure")
"""
RESTART = "--max-restarts=1"


@pytest.fixture
def machine(tmp_path):
    return StandIn(tmp_path)


def start(launch, machine, *flags):
    run = launch.run(SCRIPT, *flags, env=machine.env)
    run.await_output("attempt 0")
    return run


def gpu_events(run):
    return [event["event"] for event in run.events() if event["event"].startswith("gpu_")]


def test_heat_then_a_hang(launch, machine):
    # GPU 0's Xid is only a sign that sampling has begun, while GPU 1 is still cool.
    machine.set(1, temperature=71, throttle=0)
    machine.xid(0, 999)
    run = start(launch, machine, "--hang-timeout=2")
    run.await_event("gpu_fault")
    machine.set(1, temperature=94, throttle=nvml.THERMAL)
    assert run.await_event("gpu_hot")["gpu_uuid"] == uuid_of(1)
    assert run.await_event("gpu_throttling")["gpu_uuid"] == uuid_of(1)
    run.type("hang\n")
    run.finish(124)
    assert "GPU 1 rose from 71 to 94 °C" in run.verdict["gpu"]
    assert "throttling" in run.verdict["gpu"]
    assert sorted(gpu_events(run)) == ["gpu_fault", "gpu_hot", "gpu_throttling"]


def test_a_power_cap_is_no_alarm_and_heat_alone_ends_nothing(launch, machine):
    machine.set(0, temperature=80, throttle=nvml.POWER_CAP, power=700000)
    machine.set(1, temperature=94)
    run = start(launch, machine)
    run.await_event("gpu_hot")
    run.type("finish\n")
    run.finish(0)
    assert (gpu_events(run), run.incidents()) == (["gpu_hot"], [])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda machine: machine.xid(1, 79), "Xid 79"),
        (lambda machine: machine.set(1, error=nvml.LOST), "is lost"),
    ],
    ids=["xid 79", "lost"],
)
def test_no_restart_on_a_gpu_that_broke_just_before_the_crash(launch, machine, fault, words):
    machine.xid(0, 13)
    run = start(launch, machine, RESTART)
    run.await_event("gpu_fault")
    fault(machine)
    run.type("crash\n")
    run.finish(75)
    assert "attempt 1" not in run.stdout
    assert words in run.stderr
    assert run.incidents()[-1]["action"] == "kill"


def test_a_restart_waits_for_memory_to_be_freed(launch, machine):
    machine.set(1, temperature=94)
    run = start(launch, machine, RESTART)
    run.await_event("gpu_hot")  # by now the memory in use before the job is known
    machine.set(0, memory_used=40 << 30)
    machine.set(1, temperature=50, throttle=nvml.POWER_BRAKE)
    run.await_event("gpu_throttling")
    run.type("crash\n")
    assert "memory of GPU 0" in run.await_event("awaiting_gpu")["message"]
    machine.set(0, memory_used=0)
    assert "attempt 1" in run.finish(0).stdout


def test_an_application_xid_restarts(launch, machine):
    run = start(launch, machine, RESTART)
    machine.xid(1, 13)
    assert run.await_event("gpu_fault")["gpu_uuid"] == uuid_of(1)
    run.type("crash\n")
    run.finish(0)
    assert "attempt 1" in run.stdout
    assert "Xid 13" in run.verdict["gpu"]


def test_a_blocked_driver_holds_up_neither_verdict_nor_exit(launch, machine):
    machine.set(1, block=1)
    run = start(launch, machine, "--hang-timeout=2")
    run.await_event("gpu_unresponsive")
    run.type("hang\n")
    run.finish(124)
    assert "stopped answering" in run.verdict["gpu"]
    assert run.processes() == []


def test_a_sparse_library_still_shows_heat(launch, tmp_path):
    machine = StandIn(tmp_path, sparse=True)
    machine.set(0, temperature=94)
    run = start(launch, machine)
    assert run.await_event("gpu_hot")["gpu_uuid"] == uuid_of(0)
    run.type("finish\n")
    assert gpu_events(run.finish(0)) == ["gpu_hot"]


def test_without_a_driver_a_verdict_says_nothing_of_gpus(launch, machine):
    machine.set(nvml.DRIVER, error=nvml.NO_DRIVER)
    run = start(launch, machine)
    assert "not loaded" in run.await_event("gpu_unavailable")["message"]
    run.type("crash\n")
    run.finish(1)
    assert (run.verdict["gpu"], gpu_events(run)) == (None, ["gpu_unavailable"])
    assert "banner" not in run.stdout + run.stderr


def test_a_restart_waits_for_a_hot_gpu_to_cool(launch, machine):
    machine.set(0, temperature=88)
    run = start(launch, machine, RESTART)
    run.await_event("gpu_hot")
    run.type("crash\n")
    assert "to cool" in run.await_event("awaiting_gpu")["message"]
    # Another alarm takes longer to come than a restart that does not wait.
    machine.set(0, throttle=nvml.POWER_BRAKE)
    run.await_event("gpu_throttling")
    assert "attempt 1" not in run.stdout
    machine.set(0, temperature=50, throttle=0)
    assert "attempt 1" in run.finish(0).stdout


def test_on_overheat_kill(launch, machine):
    machine.set(1, temperature=94, throttle=nvml.THERMAL)
    run = start(launch, machine, "--on-overheat=kill", RESTART).finish(75)
    assert "attempt 1" not in run.stdout
    assert "94 °C" in run.verdict["gpu"]
