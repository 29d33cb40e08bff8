"""A job that waits for work is idle; one in which training waits for a prompt is not."""

from dataclasses import replace

import pytest

from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.decide.stall import Clock
from ddpwatch.diagnose.evidence import node_summary
from ddpwatch.diagnose.evidence.history import RankHistory
from ddpwatch.model import DetailLevel, EventName, Frame, Thread, Tier
from ddpwatch.model.waits import Idle
from ddpwatch.settings import Settings
from tests.support.samples import ENGINE, TORCH, group, line, op, rank, verdict_of, working

IMPATIENT = Settings(hang_timeout_s=1, max_stall_s=1)
DDP = Frame(f"{TORCH}/nn/parallel/distributed.py", 1, "_sync_buffers")


def idle(number, kind=Idle.REQUEST, **more):
    thread = Thread("MainThread", (line(1, "requests.get()"),), training=True, idle=kind)
    return rank(number, groups=[group([0, 1])], for_s=4000, threads=(thread,), **more)


def waiter(name, *frames, **more):
    return rank(1, *frames, groups=[group([0, 1], op(11, name))], for_s=1000, **more)


def call(name):
    return Frame(f"{TORCH}/distributed/distributed_c10d.py", 1, name, "work.wait()")


@pytest.mark.parametrize(
    "other",
    [
        idle(1, cuda=True),
        waiter("broadcast", call("broadcast"), call("broadcast_object_list"), line(2)),
        waiter("broadcast", line(2, "size.item()"), cuda=True),
        waiter("barrier", call("barrier"), line(2)),
        rank(1, ended_s=5.0),
    ],
    ids=["idle too", "in a broadcast", "past one, on a GPU", "in a barrier", "finished"],
)
def test_no_limit_ends_an_idle_server(other):
    verdict = verdict_of(idle(0), other)
    assert (verdict.tier, verdict.summary) == (Tier.PAUSED, "idle, waiting for a request")
    for settings in (Settings(), IMPATIENT):
        assert policy.due(verdict, [idle(0), other], settings, 4000) is policy.Due.NOTHING


@pytest.mark.parametrize(
    "other",
    [
        waiter("all_reduce", ENGINE, line(2)),
        waiter("all_reduce", call("all_reduce"), line(2)),
        waiter("all_reduce", line(2, "loss.item()"), cuda=True),
        waiter("broadcast", call("broadcast"), DDP, line(2)),
    ],
    ids=["backward", "all_reduce", "on a GPU", "DDP's own broadcast"],
)
@pytest.mark.parametrize("kind", Idle)
def test_a_rank_that_holds_up_training_is_the_culprit(other, kind):
    verdict = verdict_of(idle(0, kind), other)
    assert (verdict.tier, verdict.culprits) == (Tier.SILENT, (0,))
    assert verdict == verdict_of(idle(0, None), other)


def test_a_servers_thread_that_outlives_training_is_a_hang_at_exit():
    assert verdict_of(idle(0, ended_s=20.0)).cause == "exit_hang"
    assert verdict_of(idle(0, ended_s=20.0, steps=0)).tier is Tier.PAUSED


def test_nodes_are_idle_only_together_and_stay_closely_observed():
    serving = node_summary.take([idle(0, idle_s=0.0)])
    following = node_summary.take([waiter("broadcast", call("broadcast"), waiting_s=None)])
    training = node_summary.take([rank(1, for_s=0)])
    assert node_summary.pause([serving, following])
    assert node_summary.detail([serving]) is DetailLevel.THREADS
    assert node_summary.pause([following]) is node_summary.pause([serving, training]) is None
    assert node_summary.detail([serving, training]) is DetailLevel.STATUS


def test_idleness_stops_the_clock_without_an_event():
    clock, reason = Clock(0), node_summary.pause([node_summary.take([idle(0)])])
    events = [clock.set_pause(each) for each in (reason, None, reason, "snoozed", reason)]
    assert [e and e.name for e in events] == [None] * 3 + [EventName.JOB_PAUSED, "job_resumed"]
    clock.advance(1)
    assert (clock.idle, clock.time) == (True, 0)


def test_the_time_before_idleness_counts_for_nothing():
    history = RankHistory()
    for now in range(4):
        history.update(now, [rank(0, steps=now)])
    history.start_afresh(100)
    (waiting,) = history.update(101, [rank(0, steps=3)])
    assert (waiting.idle_s, waiting.quiet_s, waiting.was_idle) == (1, 1, True)
    (training,) = history.update(150, [rank(0, steps=4)])
    assert (training.gap_s, training.longest_step_s, training.was_idle) == (1, 1, False)


def test_a_cell_that_loads_data_has_as_long_as_a_script_that_starts():
    busy = working(rank(0, for_s=60))
    for was_idle, due in ((False, policy.Due.REPORT), (True, policy.Due.NOTHING)):
        sample = replace(busy, was_idle=was_idle)
        assert policy.due(verdict_of(sample), [sample], Settings(), 60) is due
