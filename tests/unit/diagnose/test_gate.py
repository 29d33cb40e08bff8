"""The seven principles, on constructed samples: each acquittal beside the job that is ended."""

from dataclasses import replace

import pytest

from ddpwatch.diagnose import gate
from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.decide.policy import Due
from ddpwatch.diagnose.gate import grace, timeouts
from ddpwatch.model import Activity, Effort, Failure, Frame, Snapshot, State, Thread, Tier, World
from ddpwatch.settings import Settings
from tests.support.samples import (
    BUSY,
    COLLECTIVE,
    ENGINE,
    blame,
    group,
    line,
    op,
    rank,
    verdict_of,
    working,
)

LIB, SITE = "/usr/lib/python3.11", "/venv/lib/python3.11/site-packages"
RUN = Frame(f"{LIB}/threading.py", 982, "run", "self._target(*self._args, **self._kwargs)")
UNTIMED = Frame(f"{LIB}/threading.py", 327, "wait", "waiter.acquire()")
TIMED = Frame(f"{LIB}/threading.py", 331, "wait", "gotit = waiter.acquire(True, timeout)")
PAIR = [0, 1]


def cycle(timeout_s=1800):
    """Ranks 0 and 1, each in an all-reduce of another group."""
    lists = [[op(5, timeout_s=timeout_s)], []]
    return [
        rank(
            n,
            COLLECTIVE,
            line(7),
            groups=[group(PAIR, *lists[n]), group(PAIR, *lists[1 - n], name="1")],
        )
        for n in PAIR
    ]


def beside(sample, *threads):
    return replace(sample, threads=(*sample.threads, *threads))


def with_thread(sample, **changes):
    return replace(sample, threads=(replace(sample.threads[0], **changes),))


def due(*ranks, **settings):
    return policy.due(verdict_of(*ranks), ranks, Settings(**settings), 5)


def acquitted(*ranks):
    verdict = verdict_of(*ranks)
    assert verdict.tier is not Tier.DEADLOCK and verdict.doubted
    assert due(*ranks) is Due.REPORT
    return verdict.unless


def test_a_plain_cycle_is_ended():
    assert due(*cycle()) is Due.END


@pytest.mark.parametrize(
    ("thread", "acquits"),
    [
        (Thread("t", (line(3, "time.sleep(9)"), RUN)), True),
        (Thread("t", (TIMED, line(3), RUN)), True),
        (Thread("t", (UNTIMED, line(3), RUN), woke=True), True),
        (Thread("t", (COLLECTIVE, line(3), RUN), woke=True), True),
        (Thread("t", (TIMED, RUN), timer="/job/train.py"), True),
        (
            Thread("t", (Frame(f"{LIB}/concurrent/futures/thread.py", 58, "run", "self.fn()"),)),
            True,
        ),
        (Thread("t", (UNTIMED, line(3), RUN)), False),
        (Thread("t", (line(3, "task = tasks.get()"), RUN)), False),
        (Thread("t", (COLLECTIVE, line(3), RUN)), False),
        (Thread("t", (TIMED, RUN), timer=f"{SITE}/codecarbon/scheduler.py"), False),
        (Thread("t", (TIMED, Frame(f"{SITE}/tqdm/_monitor.py", 60, "run"))), False),
        (
            Thread(
                "t",
                (Frame(f"{LIB}/concurrent/futures/thread.py", 81, "_worker", "q.get(block=True)"),),
            ),
            False,
        ),
    ],
)
def test_which_threads_acquit(thread, acquits):
    first, second = cycle()
    ranks = first, beside(second, thread)
    if acquits:
        assert "rank 1 has a" in acquitted(*ranks)
    else:
        assert due(*ranks) is Due.END


def test_the_threads_of_a_trainer_that_was_installed_with_pip_are_the_scripts():
    own = Frame(f"{SITE}/bigtrainer/loop.py", 1, "fit", "time.sleep(1)")
    first, second = cycle()
    second = beside(with_thread(second, frames=(COLLECTIVE, own)), Thread("t", (own, RUN)))
    assert "thread" in acquitted(first, second)


def test_a_rank_outside_the_cycle_or_a_child_at_work_acquits():
    assert "rank 2 may wake, at train.py:1" in acquitted(*cycle(), rank(2))
    assert blame(verdict_of(*cycle(), working(rank(2)))) == (Tier.WORKING, (2,), ())
    assert due(*cycle(), rank(2), hang_timeout_s=5) is Due.END
    assert due(*cycle(), working(rank(2)), hang_timeout_s=5) is Due.REPORT
    assert due(*cycle(), rank(2, state=State.EXITED, exit_code=0, ended_s=9.0)) is Due.END
    first, second = cycle()
    assert "child" in acquitted(first, replace(second, activity=Activity(child_cpu=1.0)))


def test_a_wait_for_a_rank_that_has_exited_is_reported_while_a_thread_may_yet_act():
    gone = rank(0, state=State.EXITED, exit_code=0, ended_s=20.0, quiet_s=0.0, activity=None)
    joining = Frame(f"{LIB}/threading.py", 1, "wait")
    waiter = rank(1, joining, line(7), groups=[group(PAIR, op(5))])
    waiter = beside(waiter, Thread("t", (line(3, "time.sleep(9)"), RUN)))
    ranks = replace(gone, threads=(), groups=(group(PAIR),)), waiter
    assert verdict_of(*ranks).quiet_s == 20
    assert due(*ranks) is Due.REPORT
    assert due(*ranks, hang_timeout_s=5) is Due.END
    assert due(ranks[0], working(waiter), hang_timeout_s=5) is not Due.END


def test_a_mismatch_needs_no_such_care():
    ranks = [
        rank(n, COLLECTIVE, groups=[group(PAIR, op(5, name))])
        for n, name in enumerate(("barrier", "gather"))
    ]
    assert due(*ranks, working(rank(2))) is Due.END


def test_a_script_that_has_ended():
    waiter = rank(0, COLLECTIVE, line(7), groups=[group(PAIR, op(5))])
    joining = Frame(f"{LIB}/threading.py", 1590, "_shutdown", "lock.acquire()")
    over = rank(1, joining, groups=[group(PAIR)], ended_s=20.0)
    sleeper = Thread("t", (line(3, "time.sleep(9)"), RUN))
    assert due(waiter, over) is Due.END
    assert "thread" in acquitted(waiter, beside(over, sleeper))
    assert "exit handler" in acquitted(waiter, with_thread(over, frames=sleeper.frames[:1]))
    died = replace(beside(over, sleeper), failure=Failure("ValueError", "", (line(2),), True))
    assert due(waiter, died) is Due.END


@pytest.mark.parametrize(
    ("frames", "more", "ended"),
    [
        ((UNTIMED, line(3), ENGINE), {}, True),
        ((ENGINE,), {}, True),
        ((line(3, "time.sleep(70)"), ENGINE), {}, False),
        ((UNTIMED, line(3), ENGINE), {"alarm": True}, False),
        ((ENGINE,), {"activity": BUSY}, False),
    ],
)
def test_stuck_in_backward_is_ended_by_default_only_if_it_is_hopeless(frames, more, ended):
    sample = rank(0, *frames, for_s=5000, distributed=False, **more)
    assert verdict_of(sample).tier is Tier.STUCK
    assert due(sample) is (Due.END if ended else Due.REPORT)
    assert due(sample, hang_timeout_s=60) is Due.END


def in_world(sample, store, number):
    groups = tuple(replace(each, store=store) for each in sample.groups)
    return replace(sample, world=World(store, number, 2), groups=groups)


def test_each_world_has_its_own_numbers():
    done = [in_world(rank(n, state=State.EXITED, exit_code=0, ended_s=9.0), "a", n) for n in PAIR]
    asleep = in_world(rank(2, groups=[group(PAIR)]), "b", 0)
    waiter = in_world(rank(3, COLLECTIVE, groups=[group(PAIR, op(5))]), "b", 1)
    assert blame(verdict_of(*done, asleep, waiter)) == (Tier.SILENT, (2,), ())
    second = [in_world(replace(each, rank=n + 2), "b", n) for n, each in enumerate(cycle())]
    assert blame(verdict_of(*done, *second)) == (Tier.DEADLOCK, (), (2, 3))


def test_a_wait_is_on_a_work_only_if_the_probe_says_so():
    first, second = cycle()
    for code in ("engine.wait()", "store.wait(['ready'])", "work.wait(timeout)"):
        assert "does not show" in acquitted(with_thread(first, frames=(line(3, code),)), second)
    assert (
        due(with_thread(first, frames=(line(3, "work.wait()"),), awaits_work=True), second)
        is Due.END
    )
    assert "more threads" in acquitted(replace(first, threads_cut=True), second)


def test_an_entry_that_outlived_its_timeout_is_no_evidence():
    def ranks(age_s):
        calls = [op(5, name, age_s=age_s, timeout_s=10) for name in ("barrier", "gather")]
        return [rank(n, groups=[group(PAIR, calls[n])]) for n in PAIR]

    assert (verdict_of(*ranks(9)).tier, verdict_of(*ranks(11)).tier) == (Tier.DEADLOCK, Tier.SILENT)


def test_only_a_short_timeout_that_is_caught_acquits():
    for timeout_s, catches, ended in ((10, True, False), (10, False, True), (1800, True, True)):
        first, second = cycle(timeout_s)
        assert (due(with_thread(first, catches=catches), second) is Due.END) is ended


def test_the_saved_verdict_explains_only_the_failure_that_the_timeout_caused():
    before = Snapshot(
        (rank(0, COLLECTIVE, groups=[group(PAIR, op(5))]), rank(1, groups=[group(PAIR)]))
    )
    saved, (waiter, holdout) = verdict_of(*before.ranks), before.ranks

    def explains(*ranks):
        return timeouts.explains(saved, before, Snapshot(ranks, failed=True))

    assert explains(replace(waiter, exit_code=1), holdout)
    assert not explains(replace(waiter, exit_code=1, steps=11), holdout)
    assert not explains(waiter, replace(holdout, exit_code=3))


@pytest.mark.parametrize(
    ("change", "moved"),
    [
        ({}, False),
        ({"collectives": 11}, False),  # on a side thread
        ({"still_s": 0.0}, False),  # it polls
        ({"state": State.EXITED, "exit_code": -9}, False),
        ({"steps": 11}, True),
        ({"collectives": 11, "still_s": 0.1}, True),
        ({"still_s": 0.1, "threads": rank(0, line(2)).threads}, True),
        ({"state": State.EXITED, "exit_code": 0}, True),
    ],
)
def test_what_withdraws_a_verdict(change, moved):
    sample = rank(0)
    assert gate.moved(verdict_of(sample), [sample], [replace(sample, **change)]) is moved


def test_who_is_at_work_after_the_signal():
    asleep = rank(0)
    before = set(grace.places_of(asleep, asleep.threads))
    assert not grace.at_work(asleep, before)
    assert grace.at_work(working(asleep), before)
    assert grace.at_work(rank(0, line(9, "time.sleep(3)")), before)
    assert not grace.at_work(rank(0, COLLECTIVE, line(9)), before)
    assert not grace.at_work(rank(0, UNTIMED, line(9)), before)


@pytest.mark.parametrize(
    ("effort", "until_s", "in_full", "over_s"),
    [
        (Effort.NONE, 0, False, 2),
        (Effort.NONE, 0, True, 30),
        (Effort.WORKING, 10, False, 12),
        (Effort.WORKING, 999, False, 30),
        (Effort.WRITING, 40, False, 50),
        (Effort.WRITING, 999, True, 300),
    ],
)
def test_how_long_the_grace_lasts(effort, until_s, in_full, over_s):
    allowed = gate.Grace(30, in_full=in_full)
    ends = (s for s in range(999) if allowed.is_over(s, effort if s <= until_s else Effort.NONE))
    assert next(ends) == over_s


def test_a_long_backward_keeps_its_whole_grace_when_the_job_is_preempted():
    assert policy.is_hung(verdict_of(rank(0, ENGINE)), by_hand=False)
    assert not policy.is_hung(verdict_of(rank(0, ENGINE, activity=BUSY)), by_hand=False)


def test_a_rank_that_has_finished_is_blamed_only_if_it_stopped_short():
    def names(**more):
        waiter = rank(0, COLLECTIVE, line(7), groups=[group(PAIR, op(5, "barrier"))], **more)
        return blame(verdict_of(waiter, rank(1, state=State.EXITED, exit_code=0, ended_s=9.0)))[1:]

    assert names() == ((), (0, 1))
    assert names(in_loop=True) == names(steps=11) == ((1,), ())
