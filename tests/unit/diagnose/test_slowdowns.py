"""Simulated jobs: those that have become slower, and healthy ones that look like them."""

import pickle
import random
from dataclasses import replace

import pytest

from ddpwatch.diagnose.alarms import slowdowns
from ddpwatch.diagnose.alarms.step_times import StepTimes
from ddpwatch.model import AlarmEvent, Frame
from ddpwatch.model.trends import Slowdown, SlowLine
from tests.support.step_simulator import COMPUTE, EVALUATE, LOADER, QUEUED, READ, simulate


@pytest.mark.parametrize(
    ("step_s", "factor", "onset"), [(0.002, 40, 10_000), (0.05, 1.6, 400), (2, 3, 20), (30, 2, 20)]
)
def test_a_sudden_slowdown_is_dated_and_placed(step_s, factor, onset):
    def step(n, *_):
        return {READ: step_s * (factor - 1) * (n >= onset), COMPUTE: step_s}

    event, _ = simulate(step, step_s * onset + max(60, 20 * factor * step_s))
    assert isinstance(event, AlarmEvent)
    assert event.fields == {
        "before_s": pytest.approx(step_s),
        "after_s": pytest.approx(step_s * factor),
        "step": pytest.approx(onset, abs=1),
        "file": "/job/train.py",
        "line": READ,
    }


@pytest.mark.parametrize("seed", range(12))
def test_steps_that_keep_time_with_the_heartbeat_do_not_mislead(seed):
    event, _ = simulate(lambda n, *_: {READ: 0.3 * (n > 50), COMPUTE: 0.7}, 200, seed)
    assert event.fields["line"] == READ


def test_creeping_is_told_from_a_sudden_change():
    event, _ = simulate(lambda n, *_: {READ: max(0, n - 300) / 2000, COMPUTE: 0.1}, 150)
    assert "crept from 100 ms" in event.message
    assert (event.fields["line"], event.fields["step"]) == (READ, pytest.approx(300, abs=50))


@pytest.mark.parametrize("slow", [0, 2])
def test_a_rank_that_waits_is_not_where_the_time_goes(slow):
    def step(n, _, rank):
        return {READ: 0.2 * (n >= 200 and rank == slow), COMPUTE: 0.1}

    event, _ = simulate(step, 80, ranks=3)
    assert event.fields["line"] == READ
    assert f"On rank {slow}, the new time" in event.message


def test_a_loader_that_gives_its_batches_in_bursts_is_named():
    event, _ = simulate(lambda n, *_: {LOADER: 4 * (n >= 99 and n % 8 == 0), COMPUTE: 0.3}, 200)
    assert (event.fields["line"], "num_workers" in event.message) == (LOADER, True)


def test_a_slowdown_is_found_among_evaluations_and_on_a_busy_machine():
    def step(n, now, _):
        slow = {READ: 0.3, QUEUED: 0.1} if now > 40 else {}
        return {**slow, COMPUTE: 0.1, EVALUATE: 5 * (n % 100 == 99)}

    assert simulate(step, 150)[0].fields["line"] == READ


HEALTHY = {
    "warm-up": lambda n, now: {COMPUTE: 0.1 + 1 / (1 + now)},
    "a quick start": lambda n, now: {COMPUTE: 0.02 if now < 8 else 0.1},
    "a slow half minute": lambda n, now: {COMPUTE: 0.1, READ: 0.3 * (30 < now < 60)},
    "a stall": lambda n, now: {COMPUTE: 0.1, READ: 80 * (n == 300)},
    "a busy machine": lambda n, now: {COMPUTE: 0.1, QUEUED: 0.3 * (now > 30)},
    "a shared core": lambda n, now: {COMPUTE: 0.18 if now > 30 else 0.1},
    "epochs": lambda n, now: {COMPUTE: 0.1, LOADER: 3 * (n % 40 == 39)},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_raises_nothing(name):
    assert simulate(lambda n, now, _: HEALTHY[name](n, now), 150, cpu_bound=True)[0] is None


@pytest.mark.parametrize("seed", range(12))
def test_no_mix_of_noise_and_evaluation_raises_anything(seed):
    chance = random.Random(seed)
    step_s, spread = 10 ** chance.uniform(-1.2, 0.3), chance.choice([0, 0.1, 0.6])
    every, break_s = chance.choice([2, 5, 20, 100]), step_s * chance.choice([5, 20, 40])

    def step(n, now, _):
        evaluates = now > 30 + 15 * step_s and n % every == 0
        return {COMPUTE: step_s * chance.lognormvariate(0, spread), EVALUATE: break_s * evaluates}

    assert simulate(step, 200, seed)[0] is None


def test_what_is_kept_does_not_grow_with_the_job():
    times, sizes = StepTimes(), []
    for n in range(1, 6001):
        times.add(n, n * 100.0, 100.0, n, [])
        if n in (190, 6000):
            sizes.append(len(pickle.dumps(times)))
    assert sizes[1] < 1.2 * sizes[0]


def finding(line, ranks, waiting, **more):
    place = SlowLine(line and Frame("/job/train.py", line, "main"), 1.0, ranks, waiting)
    return Slowdown(0.1, 0.3, 400, False, place, **more)


def test_nodes_must_agree_and_the_one_that_waits_least_speaks():
    waiter, culprit = finding(30, (0,), 0.7), finding(10, (1,), 0.0)
    assert slowdowns.for_job([waiter, culprit]) == culprit
    assert slowdowns.for_job([waiter, waiter, None]) is None
    assert slowdowns.for_job([replace(culprit, rounds=9), None]) is None
    assert slowdowns.for_job([waiter, replace(culprit, excused=True)]) is None
    assert slowdowns.for_job([culprit, finding(10, (2,), 0.1)]).line.ranks == (1, 2)


def test_an_unknown_line_is_waited_for_but_not_for_ever():
    assert slowdowns.for_job([finding(None, (0,), 0.0)]) is None
    event = slowdowns.event(slowdowns.for_job([finding(None, (0,), 0.0, rounds=3)]))
    assert (event.fields["file"], event.fields["line"]) == (None, None)


def test_the_fix_survives_long_names():
    frame = Frame("/long" * 200, 7, "f" * 300)
    line = SlowLine(frame, 0.5, tuple(range(0, 9000, 2)), 0.0, "g" * 300)
    message = slowdowns.event(Slowdown(0.1, 0.3, 10**9, True, line, gpu="GPU " * 99)).message
    assert len(message) <= 600
    assert message.endswith("check its cooling and power")
