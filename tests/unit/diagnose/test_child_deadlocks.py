"""A wait for a forked child is a deadlock only if every part of the proof holds."""

from dataclasses import replace

import pytest

from ddpwatch.model import Awaited, Child, Frame, RankSample, State, Thread, Tier, WaitKind
from ddpwatch.report.incidents.incident_file import scrub
from tests.support.samples import COLLECTIVE, blame, group, line, op, rank, verdict_of, working

LIBRARY = "/usr/lib/python3.11/multiprocessing"
LOCKED = Child(7, "python", forked=True, idle=True, locked=True, still_s=9)
NO_TASK = (Frame(f"{LIBRARY}/queues.py", 1, "get"), Frame(f"{LIBRARY}/pool.py", 1, "worker"))
RESTING = replace(LOCKED, pid=8, locked=False, threads=(Thread("main", NO_TASK, training=True),))
WAIT = Awaited(WaitKind.POOL, pids=(7, 8), certain=True)
WAITER = rank(1, COLLECTIVE, line(2), groups=[group([0, 1], op(5))])


def holdout(*children, awaited=WAIT, **more):
    groups = [group([0, 1], op(4, done=True))]
    return rank(
        0, line(1, "pool.map(f)"), groups=groups, awaited=awaited, children=children, **more
    )


def test_the_proof():
    verdict = verdict_of(holdout(LOCKED, RESTING), WAITER)
    assert (verdict.cause, blame(verdict)) == ("fork_deadlock", (Tier.DEADLOCK, (0,), ()))
    assert verdict.waiting == (1,) and verdict.unless is None


def test_no_handler_of_pythons_runs_inside_openmp():
    child = replace(LOCKED, handles_signals=True, awaited=Awaited(WaitKind.OPENMP))
    assert verdict_of(holdout(child, RESTING), WAITER).tier is Tier.DEADLOCK


FLAWS = {
    "a timeout": holdout(LOCKED, RESTING, awaited=replace(WAIT, certain=False)),
    "a worker that was not read": holdout(LOCKED),
    "a worker with no stack": holdout(LOCKED, replace(RESTING, threads=())),
    "a child that has just woken": holdout(replace(LOCKED, still_s=2), RESTING),
    "a rank that has just come": holdout(LOCKED, RESTING, still_s=2),
    "no fork": holdout(replace(LOCKED, forked=False), RESTING),
    "a shared lock": holdout(replace(LOCKED, locked=False), RESTING),
    "a stopped child": holdout(replace(LOCKED, state=State.STOPPED), RESTING),
    "the child's alarm": holdout(replace(LOCKED, alarm=True), RESTING),
    "the child's handler": holdout(replace(LOCKED, handles_signals=True), RESTING),
    "the rank's alarm": holdout(LOCKED, RESTING, alarm=True),
    "a sibling that sleeps": holdout(LOCKED, RESTING, Child(9, "sleep")),
}


@pytest.mark.parametrize("name", FLAWS)
def test_with_a_flaw_the_wait_is_only_described(name):
    verdict = verdict_of(FLAWS[name], WAITER)
    assert (verdict.cause, blame(verdict)) == ("holdout_blocked", (Tier.SILENT, (0,), ()))
    assert "waiting for a pool's worker" in verdict.summary and verdict.unless


@pytest.mark.parametrize("other", [rank(2), working(rank(2)), RankSample(2, State.UNREACHABLE)])
def test_a_rank_outside_the_wait_acquits(other):
    assert verdict_of(holdout(LOCKED, RESTING), WAITER, other).tier is Tier.SILENT


def test_a_hang_at_exit_stays_one():
    verdict = verdict_of(replace(holdout(LOCKED, RESTING, ended_s=20.0), groups=()))
    assert (verdict.tier, verdict.cause) == (Tier.SILENT, "exit_hang")


@pytest.mark.parametrize("kind", sorted(set(WaitKind) - {WaitKind.EMPTY_LOADER}))
def test_a_described_wait_keeps_its_blame_and_no_secret(kind):
    secret = "https://me:hunter2@localhost/\x1b[2J"
    awaited = Awaited(kind, secret, mount=secret)
    sample = holdout(replace(LOCKED, awaited=awaited), awaited=awaited)
    plain, verdict = verdict_of(holdout(awaited=None), WAITER), verdict_of(sample, WAITER)
    assert (verdict.cause, blame(verdict)) == (plain.cause, blame(plain))
    assert "waiting for" in verdict.summary and "\x1b" not in verdict.summary
    assert "hunter2" not in verdict.summary + repr(scrub(sample))
