"""The rank that failed, from the exception of Ray Train's driver."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.model import Failure, Frame
from ddpwatch.observe.heartbeats import Heartbeat, ProcessId
from ddpwatch.observe.processes import ray_failures
from ddpwatch.observe.processes.rank_assignment import Process

MESSAGE = """\
Training failed due to worker errors:
[Rank 1,2 Error Snippet]:
Traceback (most recent call last):
  File "/job/train.py", line 25, in work
    load()
  File "/job/train.py", line 9, in load
    raise ValueError("a bad batch")
    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
ValueError: a bad batch

[Rank 3 Error Snippet]:
A worker health check failed.
"""
IN_RAY = Frame("/site-packages/ray/train/v2/thread_runner.py", 1, "_run_target")


def endings(failure, frame=IN_RAY):
    driver = Process(ProcessId(9, 9), (), Heartbeat(0, failure=failure))
    ranks = {
        n: Process(ProcessId(n, n), (), Heartbeat(0), last_stack=(frame,), died_at=1, exit_code=1)
        for n in range(3)
    }
    ray_failures.amend(ranks, [driver, *ranks.values()])
    return [(p.exit_code, p.beat.failure and p.beat.failure.frames[0].line) for p in ranks.values()]


def test_only_the_ranks_that_raised_have_failed():
    failure = Failure("WorkerGroupError", MESSAGE, fatal=True)
    assert endings(failure) == [(None, None), (1, 9), (1, 9)]
    assert ray_failures.parse(MESSAGE)[1].message == "a bad batch"


def test_the_drivers_own_error_is_no_ranks():
    assert endings(Failure("KeyError", "loss", fatal=True)) == [(0, None)] * 3


def test_other_launchers_ranks_keep_their_exit_codes():
    failure = Failure("KeyError", "loss", fatal=True)
    assert endings(failure, Frame("/job/train.py", 1, "work")) == [(1, None)] * 3


@settings(max_examples=40)
@given(st.integers(0, len(MESSAGE)), st.integers(0, 80))
def test_a_message_that_was_cut_gives_no_failure_without_a_place(start, length):
    found = ray_failures.parse(f"{MESSAGE[:start]} … {MESSAGE[start + length :]}")
    assert all(failure.frames and failure.fatal for failure in found.values())
