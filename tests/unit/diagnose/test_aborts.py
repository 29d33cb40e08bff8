"""Stacks like those that gloo's aborts left under Lightning, and the deaths that resemble them."""

from dataclasses import replace

import pytest

from ddpwatch.model import Failure, Frame, State, Thread
from tests.support.samples import COLLECTIVE, ENGINE, line, rank, verdict_of

RESET = "[gloo/transport/tcp/pair.cc:537] Read error [127.0.0.1]:37011: Connection reset by peer"
FIT = line(18, "trainer.fit(net)")


def stack(number, innermost=COLLECTIVE):
    return innermost, Frame("/venv/site-packages/lightning/loop.py", number, "run"), FIT


def aborted(number, frames, code=-6, thread="thread", **more):
    threads = (Thread(thread, frames, training=True),)
    more = {"state": State.EXITED, "groups": None, "ended_s": 0.5, **more}
    return rank(number, threads=threads, exit_code=code, **more)


def victim(number, frames, message=RESET, **more):
    failure = Failure("RuntimeError", message, frames, fatal=True)
    return rank(number, threads=(), groups=None, failure=failure, ended_s=0.6, **more)


def named(*ranks):
    verdict = verdict_of(*ranks, failed=True)
    return verdict.cause, verdict.culprits, verdict.suspects, verdict.waiting


@pytest.mark.parametrize("known", [{}, {"distributed": False}, {"code": None}], ids=str)
def test_the_odd_stack_is_blamed_and_a_tie_has_suspects(known):
    ranks = aborted(0, stack(1), **known), victim(1, stack(2)), rank(2, *stack(2))
    assert named(*ranks) == ("collective_mismatch", (0,), (), (1, 2))
    assert named(*ranks[:2]) == ("collective_mismatch", (), (0, 1), ())


def test_a_rank_that_has_yet_to_queue_the_same_call_is_not_the_odd_one():
    queuing = replace(COLLECTIVE, line=2990, code="work = group.allreduce([tensor], opts)")
    ranks = aborted(0, stack(2, queuing)), victim(1, stack(2)), victim(2, stack(2))
    assert named(*ranks)[:3] == ("collective_mismatch", (), (0, 1, 2))
    verdict = verdict_of(*ranks, failed=True)
    assert "one shape" in verdict.advice and verdict.divergence is None


@pytest.mark.parametrize("method", ["__init__", "__eq__", "__hash__", "<lambda>"])
def test_a_rank_that_is_aborted_inside_a_generated_method_is_still_in_its_call(method):
    gather = Frame("/venv/site-packages/torch/distributed/_functional_collectives.py", 212, "f")
    frames = Frame("<string>", 3, method), gather, line(36, "bias.full_tensor()")
    ranks = aborted(0, frames), victim(1, stack(2)), victim(2, stack(2))
    assert named(*ranks) == ("collective_mismatch", (0,), (), (1, 2))
    verdict = verdict_of(*ranks, failed=True)
    assert verdict.where[0].line == 36 and not verdict.sites[0].callers


def test_the_sender_is_blamed_though_the_receivers_died():
    ranks = victim(0, stack(1)), aborted(1, stack(2, ENGINE)), aborted(2, stack(2, ENGINE))
    assert named(*ranks) == ("collective_mismatch", (0,), (), (1, 2))


def test_a_traceback_that_was_raised_again_or_caught_early_is_the_same_call():
    inner, loop, _ = stack(2)
    again = victim(2, (inner, loop, replace(loop, line=99), FIT))
    longer = aborted(1, (*stack(2), Frame("<string>", 1, "spawn_main")))
    assert named(victim(0, stack(1)), longer, again)[1] == (0,)


def test_a_rank_that_got_past_a_broadcast_is_not_blamed():
    broadcast = stack(1, replace(COLLECTIVE, function="broadcast"))
    ranks = victim(0, broadcast), aborted(1, broadcast), victim(2, stack(2))
    assert named(*ranks)[:3] == ("collective_mismatch", (), (0, 1, 2))


def test_a_peer_that_the_launcher_stopped_is_not_blamed():
    stopped = replace(aborted(1, (), code=-15), threads=())
    assert named(aborted(0, stack(1)), stopped)[:3] == ("collective_mismatch", (), (0, 1))


@pytest.mark.parametrize(
    "dead",
    [
        aborted(0, stack(1), thread="current thread"),
        aborted(0, stack(1), code=-11),
        replace(aborted(0, (), code=-9), threads=()),
    ],
    ids=["abort in Python's thread", "segfault", "SIGKILL"],
)
def test_a_native_fault_or_a_kill_is_that_ranks_own(dead):
    assert named(dead, victim(1, stack(2))) == ("signal", (0,), (), (1,))


def test_an_abort_where_no_call_can_differ_is_no_mismatch():
    backward = stack(1, ENGINE)
    assert named(aborted(0, backward), victim(1, backward))[0] != "collective_mismatch"
    assert named(aborted(0, (FIT,)), victim(1, stack(2)))[0] != "collective_mismatch"
    assert named(aborted(0, stack(1)), rank(1, FIT))[0] != "collective_mismatch"


def test_nccls_watchdog_aborts_ranks_that_ran_ahead_to_different_calls():
    ranks = [aborted(number, stack(number), cuda=True) for number in range(2)]
    assert named(*ranks)[0] == "signal"


def test_a_peers_own_error_comes_before_the_abort_that_its_cleanup_caused():
    assert named(aborted(0, stack(1)), victim(1, stack(2), "bad sample"))[:2] == ("exception", (1,))
