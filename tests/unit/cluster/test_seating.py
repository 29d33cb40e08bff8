"""Who sits where, over random sequences of faults."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.cluster.seating import LastAttempt, plan, seat_after
from ddpwatch.model.seats import Origin, Seating, SeatLimits, Spare


class Job:
    """Keeps the hosts in their seats, as the agents would."""

    def __init__(self, count, spares, least=None):
        self.hosts = [f"host{n}" for n in range(count)]
        self.spares = [Spare(n, f"spare{n}") for n in range(spares)]
        self.limits = SeatLimits(least or count, count)
        self.seating = Seating(count)
        self.events = []

    def fail(self, seat=None, *, gone=(), hardware=None, cause="signal"):
        """Returns whether the job can go on."""
        origin = None if seat is None else Origin(seat, self.hosts[seat], cause, hardware)
        last = LastAttempt(dict(enumerate(self.hosts)), gone, origin=origin)
        planned = plan(self.seating, last, self.spares, self.limits)
        if planned is None:
            return False
        self.seating = seating = planned.seating
        self.events += [str(event.name) for event in planned.events]
        seats = [(seat_after(seating, old), host) for old, host in enumerate(self.hosts)]
        seats = [pair for pair in seats if pair[0] is not None]
        for move in (move for move in seating.moves if move.slot is not None):
            (spare,) = (spare for spare in self.spares if spare.slot == move.slot)
            self.spares.remove(spare)
            seats.append((move.seat, spare.host))
        assert sorted(seat for seat, _ in seats) == list(range(seating.count))
        self.hosts = [host for _, host in sorted(seats)]
        return True


jobs = st.builds(Job, st.integers(2, 6), st.integers(0, 4), st.sampled_from([None, 1]))
faults = st.tuples(st.sampled_from(["lost", "broken", "crash", "nobody's"]), st.integers(0, 5))


@given(jobs, st.lists(faults, max_size=12))
def test_every_seat_is_filled_and_only_the_node_at_fault_loses_its_own(job, sequence):
    for kind, number in sequence:
        before = list(job.hosts)
        seat = number % len(before)
        could_go_on = len(before) - 1 + len(job.spares) >= job.limits.least
        if kind == "lost":
            goes_on = job.fail(gone=[seat])
        else:
            hardware = "a dead GPU" if kind == "broken" else None
            goes_on = job.fail(None if kind == "nobody's" else seat, hardware=hardware)
        assert goes_on == (could_go_on or kind in ("crash", "nobody's"))
        if not goes_on:
            return
        left = set(before) - set(job.hosts)
        if kind == "crash":
            assert left <= {before[seat]}
        else:
            assert left == (set() if kind == "nobody's" else {before[seat]})
        assert job.limits.least <= len(job.hosts) <= job.limits.most
        assert not set(job.seating.excluded) & set(job.hosts)


@given(jobs, st.integers(0, 5))
def test_a_fault_of_one_rank_never_excludes_a_node(job, number):
    for _ in range(12):
        assert job.fail(number % len(job.hosts))
    assert job.seating.excluded == ()
    assert job.events in ([], ["ranks_moved", "fault_followed_ranks"])


@given(st.integers(2, 6), st.integers(0, 5))
def test_a_node_that_always_fails_is_out_within_four_failures(count, number):
    job = Job(count, 1)
    bad = job.hosts[number % count]
    for _ in range(4):
        assert bad not in job.hosts or job.fail(job.hosts.index(bad))
    assert job.seating.excluded == (bad,)
    assert job.events == ["ranks_moved", "node_excluded"]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_failures_that_strike_at_random_seldom_exclude_a_node(count):
    """Once a cause has started on two nodes, it never does."""
    excluded = 0
    for seats in itertools.product(range(count), repeat=5):
        job = Job(count, 1)
        assert all(map(job.fail, seats))
        excluded += bool(job.seating.excluded)
    assert 0 < excluded <= count**5 / 8


def test_without_a_spare_nobody_is_moved():
    job = Job(2, 0)
    assert all(job.fail(1) for _ in range(6))
    assert (job.events, job.hosts) == ([], ["host0", "host1"])


def test_a_fault_that_most_nodes_share_excludes_none():
    last = LastAttempt(dict(enumerate("abcd")), unfit=dict.fromkeys(range(3), "too hot"))
    spares = [Spare(n, f"spare{n}") for n in range(4)]
    assert plan(Seating(4), last, spares, SeatLimits(4, 4)) is None


def test_an_agent_that_comes_back_on_an_excluded_host_gets_no_seat():
    job = Job(2, 1)
    assert job.fail(1, hardware="a dead GPU")
    job.spares.append(Spare(7, "host1"))
    assert not job.fail(gone=[1])
