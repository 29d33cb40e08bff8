"""The search for the first difference, on random histories of calls."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.diagnose.evidence import first_difference
from ddpwatch.model import Frame, members_of
from ddpwatch.model.calls import CallHistory, CallSite, GroupCalls
from tests.support.samples import rank

EXTRA = 9
SITES = tuple(CallSite("barrier", (Frame("/job/train.py", line, "f"),)) for line in range(10))
steps = st.lists(st.integers(0, 3), min_size=2, max_size=4, unique=True)


def find(*histories, forgotten=0):
    """Rank 0's history has lost its first `forgotten` calls."""
    ranks = []
    for number, calls in enumerate(histories):
        first = 0 if number else forgotten
        group = GroupCalls("0", ((0, len(histories), 1),), 1 + first, tuple(calls[first:]))
        ranks.append(replace(rank(number), history=CallHistory(SITES, (group,))))
    return first_difference.find(ranks)


@given(steps, st.lists(st.integers(1, 20), min_size=2, max_size=5), st.integers(0, 5))
def test_ranks_that_are_only_ahead_or_behind_do_not_differ(step, lengths, forgotten):
    histories = [(step * 10)[:length] for length in lengths]
    assert find(*histories, forgotten=min(forgotten, lengths[0])) is None


@given(steps, st.integers(0, 12), st.integers(1, 6), st.integers(0, 2))
def test_an_extra_call_is_found_however_far_the_ranks_have_gone_since(step, at, since, odd):
    usual = (step * 20)[: 8 + at + since]
    histories = [usual] * 3
    histories[odd] = [*usual[: 8 + at], EXTRA, *usual[8 + at : -1]]
    found = find(*histories)
    assert (found.seq, found.later) == (8 + at + 1, since - 1)
    callers = {side.site: members_of(side.ranks) for side in found.sides}
    assert callers[SITES[EXTRA]] == [odd]


@given(st.lists(st.sampled_from([0, 1, "either"]), min_size=1, max_size=20))
def test_one_call_made_from_two_branches_is_no_difference(calls):
    histories = ([own if call == "either" else call for call in calls] for own in (7, 8))
    assert find(*histories) is None
