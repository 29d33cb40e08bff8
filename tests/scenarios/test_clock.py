"""The wall clock is set forward and back under ddpwatch and its ranks."""

from datetime import datetime

import pytest

from tests.support.clock import WallClock
from tests.support.jobs import blame, ended, job

DAY_S = 86_400


@pytest.fixture
def clock(tmp_path):
    return WallClock(tmp_path)


def test_a_jump_ends_no_wait_and_hides_no_deadlock(launch, clock):
    script = """
        if RANK == 1:
            input()
        train(5)
        if RANK == 1:
            say("is back")
            input()
            dist.barrier()
        train(1)
    """
    run = launch.torchrun(job(script), env=clock.env)
    run.await_output("rank 1 trained")
    clock.shift(DAY_S)  # far past the group's timeout, while rank 0 waits
    stall = run.await_event("stall_detected")
    run.type("\n")
    run.await_output("is back")
    clock.shift(-DAY_S)
    run.type("\n")
    assert blame(ended(run, 124))[:2] == ("deadlock", "collective_mismatch")
    (hang,), (finish,) = run.events("hang_detected"), run.events("job_finished")
    assert (stall["tier"], stall["action"]) == ("silent", "report")
    assert 10 <= stall["stalled_s"] <= finish["duration_s"] < 3600
    first, second = (datetime.fromisoformat(event["timestamp"][:19]) for event in (stall, hang))
    assert (first - second).days == 1  # ddpwatch did see the clock go back


@pytest.mark.parametrize("shift_s", [DAY_S, -DAY_S])
def test_a_checkpoint_is_let_finish_though_its_file_has_another_clocks_time(launch, clock, shift_s):
    script = """
        import os, time
        reader, writer = os.pipe()
        if os.fork():
            os.read(reader, 1)
            os._exit(1)
        with open("part", "wb", buffering=0) as file:
            for block in range(16):
                file.write(bytes(1 << 20))
                os.write(writer, b".") if block == 1 else time.sleep(0.25)
        os.rename("part", "checkpoint")
    """
    clock.shift(shift_s)
    run = launch.run(script, env=clock.env).finish(1)
    assert (run.folder / "checkpoint").stat().st_size == 16 << 20
