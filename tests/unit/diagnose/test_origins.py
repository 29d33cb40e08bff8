"""Where a failure started, and whether a machine can be its cause."""

from dataclasses import replace

import pytest

from ddpwatch.diagnose.decide import origins
from ddpwatch.model import Cause, GpuSample, Retry, Snapshot, Tier, Verdict
from tests.support.samples import rank

NODES = Snapshot(tuple(rank(n, node=n // 2, host=f"host{n // 2}") for n in range(4)))
KILLED = Verdict(Tier.CRASH, Cause.SIGNAL, (2,))


@pytest.mark.parametrize(
    ("verdict", "host"),
    [
        (KILLED, "host1"),
        (replace(KILLED, culprits=(2, 3)), "host1"),
        (replace(KILLED, culprits=(1, 2)), None),
        (Verdict(Tier.DEADLOCK, Cause.COLLECTIVE_MISMATCH, (2,)), None),
        (Verdict(Tier.CRASH, Cause.DDP_UNUSED_PARAMETERS, (2,), retry=Retry.NO), None),
        (Verdict(Tier.CRASH, Cause.DISK_FULL, (2,), retry=Retry.NO), "host1"),
    ],
)
def test_only_what_a_machine_can_cause_is_charged_to_one(verdict, host):
    origin = origins.find(verdict, NODES)
    assert (origin and origin.host) == host
    assert not (origin and origin.hardware)


def test_on_one_machine_the_gpu_is_named():
    gpus = tuple(GpuSample(n, uuid=f"GPU-{n}") for n in range(2))
    ranks = tuple(rank(n, gpu_uuids=(str(n),)) for n in range(2))
    verdict = replace(KILLED, culprits=(1,))
    assert origins.place(verdict, Snapshot(ranks, gpus)).startswith("GPU 1 (GPU-1)")
    assert origins.place(verdict, Snapshot(ranks[1:], gpus[1:])) is None
