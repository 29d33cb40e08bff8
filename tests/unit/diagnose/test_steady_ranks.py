"""A rank that moves as usual reports once a second. That must neither hide a stall nor fake one."""

import random

import pytest

from ddpwatch.diagnose.evidence import node_summary
from ddpwatch.diagnose.evidence.history import RankHistory
from ddpwatch.model import RankSample, State
from ddpwatch.observe.heartbeats import Heartbeat
from ddpwatch.observe.observer import _from_beat
from ddpwatch.probe.pace import Pace


def simulate(seed, step_s, stalls_at):
    """A probe and a loop on one clock. Returns when stalls were suspected, and ticks came."""
    rng, pace, history = random.Random(seed), Pace(0), RankHistory()
    sample_at, tick_at, usual_s, beat, looks, ticks = 0.0, rng.random(), 0.0, Heartbeat(0), [], []
    while (now := min(sample_at, tick_at)) < stalls_at + 8:
        if now == sample_at:
            steps = int(min(now, stalls_at) / step_s)
            pace.note(now, steps, None, polled=True)
            usual, was_steady = pace.is_usual(now, None, usual_s), pace.steady
            if pace.is_due(now) or not usual:
                pace.sent(now, usual=usual)
                beat = Heartbeat(now, pace.steady, pace.progress_at, steps * step_s, steps=steps)
                tick_at = now if was_steady and not pace.steady else tick_at
            sample_at += rng.uniform(0.2, 0.3)
        else:
            (rank,) = history.update(now, [_from_beat(RankSample(0, State.SLEEPING), beat, now)])
            summary = node_summary.take([rank])
            usual_s = node_summary.usual_s(summary)
            looks += [now] * bool(node_summary.detail([summary]))
            ticks.append(now)
            tick_at = now + (1.0 if rank.steady else 0.25)
    return looks, ticks


@pytest.mark.parametrize("step_s", [0.001, 0.1, 0.3, 0.55, 0.9, 2.0])
def test_a_stall_is_suspected_promptly_and_never_before(step_s):
    for seed in range(3):
        looks, ticks = simulate(seed, step_s, stalls_at=40)
        late = [at for at in looks if at > 15]
        assert 40 < late[0] < 40 + step_s + 1.5
        assert len([at for at in ticks if 15 < at < 40]) < 35
