"""Verdicts where some ranks are out of sight."""

from dataclasses import replace

import pytest

from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.decide.policy import Due
from ddpwatch.model import Failure, RankSample, State, Tier
from ddpwatch.settings import Settings
from tests.support.samples import COLLECTIVE, blame, group, line, op, rank, verdict_of

IMPATIENT = Settings(hang_timeout_s=5)


def waiter(number, world, name="all_reduce", for_s=70.0):
    groups = [group(range(world), op(9, name, age_s=for_s))]
    return rank(number, COLLECTIVE, line(7), groups=groups, for_s=for_s, node=number, host="a")


def lost(number, unheard_s=70.0, **more):
    return RankSample(number, State.UNREACHABLE, "b", node=number, unheard_s=unheard_s, **more)


def stranger(number):
    return RankSample(number, State.UNREACHABLE)


def victim(number, message="gloo: Connection closed by peer [10.0.0.2]:4242"):
    failure = Failure("RuntimeError", message, (COLLECTIVE, line(7)), fatal=True)
    return rank(number, state=State.EXITED, exit_code=1, ended_s=9.0, failure=failure, node=number)


def due(ranks, settings=None, **more):
    return policy.due(verdict_of(*ranks, **more), ranks, settings or Settings(), 99)


def test_a_node_that_fell_silent_as_the_stall_began_is_its_cause():
    ranks = [waiter(0, 2), lost(1)]
    verdict = verdict_of(*ranks)
    assert (blame(verdict), verdict.waiting) == ((Tier.STUCK, (1,), ()), (0,))
    assert verdict.nodes == "node 1 (b)"
    assert due(ranks, IMPATIENT) is Due.END
    # Only the store's path to it may be cut, while its rank writes a checkpoint.
    assert due(ranks) is due(ranks, cut_off=True) is Due.REPORT
    assert "can't be seen" in verdict.unless


@pytest.mark.parametrize(
    "other",
    [lost(1, unheard_s=500), lost(1, worked_s=70.0), stranger(1)],
    ids=["the job went on without its watchdog", "last seen at work", "never heard"],
)
def test_ranks_that_may_be_working_are_not_ended(other):
    ranks = [waiter(0, 2), other]
    assert due(ranks, IMPATIENT) is Due.REPORT
    assert 0 not in (*verdict_of(*ranks).culprits, *verdict_of(*ranks).suspects)
    assert due(ranks, Settings(max_stall_s=60)) is Due.END


def test_whoever_has_lost_the_store_or_most_nodes_blames_nobody():
    assert blame(verdict_of(waiter(0, 2), lost(1), cut_off=True)) == (Tier.STUCK, (), (1,))
    assert blame(verdict_of(waiter(0, 3), lost(1), lost(2))) == (Tier.STUCK, (), (1, 2))
    waiters = [waiter(number, 5) for number in range(3)]
    assert blame(verdict_of(*waiters, lost(3), lost(4))) == (Tier.STUCK, (3, 4), ())


def test_a_node_that_said_it_left_is_a_proof():
    verdict = verdict_of(waiter(0, 2), lost(1, 1.0, left=True), cut_off=True)
    assert (verdict.cause, blame(verdict)) == ("node_left", (Tier.DEADLOCK, (1,), ()))


def test_unseen_members_can_outvote_a_local_majority():
    seen = [waiter(0, 6, "barrier"), waiter(1, 6), waiter(2, 6)]
    verdict = verdict_of(*seen, *map(stranger, (3, 4, 5)))
    assert blame(verdict) == (Tier.DEADLOCK, (), (0, 1, 2))


def test_a_visible_holdout_is_still_named():
    sleeper = rank(1, groups=[group(range(3), op(8, done=True))])
    verdict = verdict_of(waiter(0, 3), sleeper, stranger(2))
    assert blame(verdict) == (Tier.SILENT, (1,), ())
    assert "rank 2" in verdict.unseen


def test_a_rank_that_waits_at_exit_for_unseen_ranks_has_not_hung():
    ranks = [rank(0, for_s=5000, ended_s=5000.0), stranger(1)]
    assert due(ranks, IMPATIENT) is Due.REPORT


def test_victims_name_a_lost_node_but_a_fault_of_ones_own_does_not():
    assert blame(verdict_of(victim(0), lost(1), failed=True)) == (Tier.CRASH, (1,), ())
    assert blame(verdict_of(victim(0), stranger(1), failed=True)) == (Tier.CRASH, (), ())
    own = victim(0, "division by zero")
    assert blame(verdict_of(own, lost(1), failed=True)) == (Tier.CRASH, (0,), ())


def test_ranks_that_share_a_stack_but_not_a_state_keep_their_own_places():
    first = rank(0, groups=[group(range(3), op(9))])
    verdict = verdict_of(first, replace(first, rank=1, steps=0, collectives=0), stranger(2))
    assert [site.ranks for site in verdict.sites] == [(0, 1)]
    alone = verdict_of(replace(first, groups=None), replace(first, rank=1, groups=None, ended_s=1))
    assert alone.culprits == (0,)
