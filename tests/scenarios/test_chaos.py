"""The short form of the chaos soak in tests/soak."""

from tests.soak.chaos import Chaos
from tests.soak.faults import plan


def test_a_job_comes_through_a_deadlock_a_kill_a_freeze_and_an_exception(launch):
    faults = plan(11, 4)
    assert [fault.kind for fault in faults] == ["mismatch", "SIGKILL", "SIGSTOP", "exception"]
    assert not Chaos(launch, faults).endure().problems
