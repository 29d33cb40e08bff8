import random
from array import array
from dataclasses import replace

import pytest

from ddpwatch.diagnose.alarms import ruin
from ddpwatch.model import Cause, Fingerprint, WeightReport, members_of
from ddpwatch.model.weights import NotFinite


def fingerprint(step, value, world, **more):
    sums = array("f", [1.0, 2.0, value, abs(value)]).tobytes()
    return Fingerprint("a", ((0, world, 1),), step, sums, ("same", "w"), sequence=step, **more)


def tell(finder, step, values, now=None, ended=False, **more):
    """Each rank is on a node of its own."""
    reports = [
        shared
        for rank, value in enumerate(values)
        for shared in ruin.share(
            {rank: WeightReport((fingerprint(step, value, len(values), **more),))}
        )
    ]
    return finder.update(step if now is None else now, reports, ended=ended)


@pytest.mark.parametrize("seed", range(40))
def test_the_minority_is_named_in_whatever_order_reports_come_and_a_tie_names_all(seed):
    rng, finder = random.Random(seed), ruin.RuinFinder()
    world = rng.randint(2, 9)
    odd = set(rng.sample(range(world), rng.randint(0, world // 2)))
    steps = {rank: list(range(16, 200, 16)) for rank in range(world)}
    latest, found, now = {}, [], 0
    while steps:
        rank = rng.choice(list(steps))
        value = 5 * (1 + rng.uniform(-1e-6, 1e-6)) + (rng.uniform(1, 2) if rank in odd else 0)
        latest[rank] = WeightReport((fingerprint(steps[rank].pop(0), value, world),))
        steps = {rank: left for rank, left in steps.items() if left}
        found += finder.update(now := now + 1, ruin.share(latest), ended=False)
    expected = list(range(world)) if 2 * len(odd) == world else sorted(odd)
    seen = [(each.parameter, each.step, members_of(each.ranks)) for each in found]
    assert seen == [("w", 16, expected)] * bool(odd)


def test_one_sighting_is_no_alarm_but_bars_a_rescue_until_the_ranks_agree():
    finder = ruin.RuinFinder()
    assert not tell(finder, 16, [1, 2]) and finder.unsound
    assert not tell(finder, 16, [1, 2], now=1e6, ended=True)
    assert not tell(finder, 32, [1, 1]) and not finder.unsound


def test_a_parameter_outside_ddp_is_named_but_neither_ends_the_job_nor_bars_a_rescue():
    finder = ruin.RuinFinder()
    (found,) = [r for step in (1, 32, 128) for r in tell(finder, step, [1, 2], outside=True)]
    assert "no module that DDP wraps" in found.advice and not found.certain and not finder.unsound


def test_a_fast_job_gets_some_seconds_to_average_its_weights():
    finder = ruin.RuinFinder()
    assert not tell(finder, 1, [1, 2], now=0) + tell(finder, 512, [1, 2], now=1)
    assert not tell(finder, 1024, [1, 2], now=2, rewritten=1000)
    assert not finder.unsound


def test_a_brief_job_is_judged_as_it_ends():
    finder = ruin.RuinFinder()
    assert not tell(finder, 1, [1, 2], now=0) + tell(finder, 20, [1, 2], now=1)
    assert tell(finder, 20, [1, 2], now=1, ended=True)[0].cause is Cause.REPLICAS_DIVERGED


def test_nan_is_not_also_a_divergence_and_waits_for_its_confirmation():
    finder, seen = ruin.RuinFinder(), NotFinite("w", 7)
    assert not [r for step in (1, 64, 128) for r in tell(finder, step, [1, float("nan")])]
    reports = {0: WeightReport(not_finite=replace(seen, step=8)), 2: WeightReport(not_finite=seen)}
    assert not finder.update(0, ruin.share(reports), ended=False)
    reports[0] = WeightReport(not_finite=NotFinite("w", 8, confirmed=True))
    (found,) = finder.update(0, ruin.share(reports), ended=False)
    assert ruin.alarm(found).fields == {"parameter": "w", "step": 7, "ranks": [0, 2]}
    assert not finder.update(0, ruin.share(reports), ended=False)
