"""A hundred faults at random ranks and moments. SOAK_SEED draws others, and SOAK_FAULTS more."""

import math
import os

import pytest

from tests.soak.chaos import Chaos
from tests.soak.faults import plan

SEED = int(os.environ.get("SOAK_SEED", "1"))
FAULTS = int(os.environ.get("SOAK_FAULTS", "100"))
SHARES = {"cold": 0.35, "nodes": 0.3, "warm": 0.2, "warm nodes": 0.15}


@pytest.mark.parametrize(("way", "share"), SHARES.items())
def test_a_job_comes_through_every_fault(launch, way, share):
    faults = plan(f"{SEED}-{way}", math.ceil(FAULTS * share))
    chaos = Chaos(launch, faults, nodes=2 if "nodes" in way else 1, warm="warm" in way).endure()
    warm = len(chaos.runs[0].events("warm_restart"))
    print(f"seed {SEED}: {len(faults)} faults, {chaos.echoes} second signals, {warm} warm restarts")
    assert not chaos.problems, "\n".join(chaos.problems)
    assert bool(warm) == ("warm" in way)
