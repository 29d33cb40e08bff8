"""Simulated jobs: ranks compute, meet in a collective, and are sampled as the probe does it."""

import random

import pytest

from ddpwatch.diagnose.alarms.stragglers import Stragglers
from ddpwatch.model import GpuSample, RankSample, State, Throttle


def simulate(work, seconds, ranks=2, comm=0.1, seed=0, loading=(), apart=(), gpus=()):
    """Notices with their times. `work(rank, now, rng)` is a rank's time before the collective."""
    rng, stragglers, found = random.Random(seed), Stragglers(), []
    everyone = range(ranks)
    due = [rng.uniform(0, 0.25) for _ in everyone]
    samples, waits, loads = ([0] * ranks for _ in range(3))
    now = updated = steps = 0
    while now < seconds:
        ready = [now + work(rank, now, rng) for rank in everyone]
        now += (max(ready) - now) * (1 + comm)
        steps += 1
        for rank in everyone:
            while due[rank] < now:
                waiting = due[rank] >= ready[rank] and rank not in apart
                samples[rank] += 1
                waits[rank] += waiting
                loads[rank] += rank in loading and not waiting and rng.random() < 0.4
                due[rank] += rng.uniform(0.2, 0.3)
        if now - updated >= 1:
            updated = now
            seen = [
                RankSample(
                    rank,
                    State.RUNNING,
                    gpu_uuids=(str(rank),),
                    steps=steps,
                    collectives=None if rank in apart else steps,
                    samples=samples[rank],
                    wait_samples=waits[rank],
                    loader_samples=loads[rank],
                )
                for rank in everyone
            ]
            found += [(now, notice) for notice in stragglers.update(now, seen, gpus)]
    return found


def paced(step_s, slow=(), jitter=0.05, during=lambda now: True):
    def work(rank, now, rng):
        factor = 1.5 if rank in slow and during(now) else 1
        return step_s * factor * rng.lognormvariate(0, jitter)

    return work


def named(found):
    return [notice.fields["rank"] for _, notice in found]


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("step_s", [0.1, 0.5, 2])
def test_a_slower_rank_is_named_within_a_minute(ranks, step_s):
    for seed in range(5):
        assert named(simulate(paced(step_s, {1}), 60, ranks, seed=seed)) == [1]


def test_it_is_named_once_with_the_share_lost():
    ((_, notice),) = simulate(paced(0.2, {0}), 900, comm=0)
    assert notice.name == "straggler_detected"
    assert notice.fields["lost_share"] == pytest.approx(1 / 3, abs=0.1)
    assert notice.fields["reason"] is None


def test_a_rank_that_slows_again_is_a_new_episode():
    work = paced(0.2, {1}, during=lambda now: now % 600 > 400)
    first, second = (now for now, _ in simulate(work, 1200))
    assert 400 < first < 460 and 1000 < second < 1060


def test_a_slow_pair_among_many():
    assert sorted(named(simulate(paced(0.5, {7, 40}), 60, ranks=64))) == [7, 40]


@pytest.mark.parametrize(
    ("ranks", "step_s", "jitter", "comm", "seconds"),
    [
        (2, 0.5, 0.05, 1.0, 7200),  # half of all samples wait, where sampling noise peaks
        (2, 5.0, 0.5, 0.1, 7200),  # long uneven steps, whose samples move together
        (3, 1.0, 0.4, 0.3, 3600),
        (64, 1.0, 0.1, 0.7, 300),
    ],
)
def test_equal_ranks_raise_nothing(ranks, step_s, jitter, comm, seconds):
    assert simulate(paced(step_s, jitter=jitter), seconds, ranks, comm) == []


@pytest.mark.parametrize(("every", "pause_s"), [(500, 120), (100, 10)])
def test_checkpoints_on_rank_0_are_not_straggling(every, pause_s):
    steps = iter(range(1, 10**6))

    def work(rank, now, rng):
        return pause_s if rank == 0 and next(steps) % every == 0 else 0.2

    assert simulate(work, 600) == []


def test_one_idle_rank_does_not_make_the_rest_slow():
    assert simulate(lambda rank, now, rng: 0.01 if rank == 0 else 0.5, 200, ranks=3) == []


def test_a_rank_outside_the_collectives_is_not_slow():
    assert simulate(paced(0.5), 200, ranks=3, comm=1, apart={2}) == []


def test_names_data_loading():
    ((_, notice),) = simulate(paced(0.2, {1}), 60, loading={1})
    assert notice.fields["reason"] == "data loading"


@pytest.mark.parametrize(
    ("uuid", "throttle", "reason"),
    [
        ("GPU-1", Throttle.THERMAL, "throttling"),
        ("GPU-0", Throttle.THERMAL, None),
        ("GPU-1", Throttle.POWER_CAP, None),
    ],
)
def test_names_throttling_of_its_own_gpu(uuid, throttle, reason):
    gpus = [GpuSample(0, uuid, throttle=(throttle,))]
    ((_, notice),) = simulate(paced(0.2, {1}), 60, gpus=gpus)
    assert notice.fields["reason"] == reason


def test_a_replaced_or_silent_rank_raises_nothing():
    stragglers = Stragglers()
    for now in range(300):
        waiter = RankSample(
            0, State.RUNNING, steps=now, collectives=now, samples=4 * now, wait_samples=2 * now
        )
        samples = now % 20 * 4 if now < 150 else 80
        other = RankSample(1, State.RUNNING, steps=now, collectives=now, samples=samples)
        assert stragglers.update(now, [waiter, other], ()) == []
