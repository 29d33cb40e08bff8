"""The rule, on constructed samples."""

from dataclasses import replace

import pytest

from ddpwatch.diagnose.alarms import blind_spots
from ddpwatch.diagnose.decide import policy
from ddpwatch.diagnose.decide.policy import Due
from ddpwatch.diagnose.evidence import node_summary, work
from ddpwatch.diagnose.evidence.history import RankHistory
from ddpwatch.model import Activity, DetailLevel, Failure, Frame, Phase, State, Thread, Tier, World
from ddpwatch.settings import Settings
from tests.support.samples import (
    COLLECTIVE,
    ENGINE,
    TORCH,
    blame,
    group,
    line,
    op,
    rank,
    verdict_of,
    working,
)

PAIR, TRIO = [0, 1], [0, 1, 2]


def waiter(number, members=PAIR, for_s=20.0, name="all_reduce", **more):
    pending = op(5, name, age_s=for_s, **more)
    return rank(number, COLLECTIVE, line(7), groups=[group(members, pending)], for_s=for_s)


def holdout(number, *frames, members=PAIR, **more):
    return rank(number, *frames, groups=[group(members, op(4, done=True))], **more)


def due(*ranks, held_s=0.0, **settings):
    return policy.due(verdict_of(*ranks), ranks, Settings(**settings), held_s)


def test_a_short_timeout_saves_no_verdict_on_a_holdout_that_has_hardly_been_looked_at():
    about_to_expire = waiter(0, for_s=2.0, timeout_s=3)
    assert due(about_to_expire, holdout(1, for_s=2.0, quiet_s=0.3)) is Due.NOTHING
    assert due(about_to_expire, holdout(1, for_s=2.0)) is Due.SAVE


def test_a_majority_that_late_ranks_could_overturn_names_nobody():
    five = range(5)
    early = [waiter(0, five), waiter(1, five), waiter(2, five, name="barrier")]
    late = [holdout(3, members=five), holdout(4, members=five)]
    assert blame(verdict_of(*early, *late)) == (Tier.DEADLOCK, (), (0, 1, 2, 3, 4))


def test_sizes_are_compared_only_where_they_must_be_equal():
    def sizes(name):
        return verdict_of(*(waiter(r, TRIO, name=name, numel=9 + (r == 2)) for r in TRIO))

    assert blame(sizes("all_reduce")) == (Tier.DEADLOCK, (2,), ())
    assert sizes("all_to_all").cause == "collective_never_ends"


def test_a_nccl_barrier_matches_an_all_reduce_of_one_number():
    ranks = waiter(0, TRIO, name="all_reduce_barrier", numel=1), waiter(1, TRIO, numel=1)
    assert blame(verdict_of(*ranks, holdout(2, members=TRIO))) == (Tier.SILENT, (2,), ())


def test_all_in_one_collective_blames_nobody_and_advises_on_the_transport():
    verdict = verdict_of(waiter(0), waiter(1))
    assert blame(verdict) == (Tier.STUCK, (), ())
    assert all(word in verdict.advice for word in ("P2P", "ACS", "network"))


def test_a_long_transfer_is_work():
    moving = replace(waiter(0), activity=Activity(socket_io=1e8), worked_s=0.0, quiet_s=0.0)
    assert verdict_of(moving, waiter(1)).tier is Tier.WORKING


def test_a_rank_that_cannot_be_asked_is_blamed_only_if_nobody_else_is():
    stale = rank(1, groups=None, fresh=False)
    assert verdict_of(waiter(0), stale).culprits == (1,)
    assert verdict_of(waiter(0, TRIO), stale, holdout(2, members=TRIO)).culprits == (2,)


def test_an_exited_holdout_proves_nothing_while_its_waiter_is_free():
    gone = rank(1, groups=None, fresh=False, state=State.EXITED, ended_s=9.0, exit_code=0)
    assert blame(verdict_of(replace(waiter(0), in_loop=True), gone)) == (Tier.DEADLOCK, (1,), ())
    free = working(rank(0, line(3), groups=waiter(0).groups))
    assert due(free, gone, held_s=99, hang_timeout_s=5) is not Due.END


def test_an_exception_that_ends_an_iteration_is_no_blame():
    stop = Failure("StopIteration", "", (line(2),))
    ranks = [replace(waiter(r, TRIO, name="barrier"), failure=stop) for r in PAIR]
    assert verdict_of(*ranks, waiter(2, TRIO)).culprits == (2,)


def test_ranks_in_backward_on_a_backend_with_no_recorder_are_waiters():
    unrecorded = rank(0, ENGINE, line(7), groups=None, collectives=None)
    assert blame(verdict_of(unrecorded, rank(1, groups=None, collectives=None))) == (
        Tier.SILENT,
        (1,),
        (),
    )


def test_a_wait_for_another_node_is_never_ended_by_hang_timeout():
    assert blame(verdict_of(waiter(0))) == (Tier.SILENT, (), ())
    assert due(waiter(0), hang_timeout_s=5) is Due.REPORT


def test_a_closure_inside_the_optimizer_is_not_the_optimizer():
    wrapper = Frame(f"{TORCH}/optim/optimizer.py", 1, "wrapper")
    step = Frame(f"{TORCH}/optim/sgd.py", 1, "step", "loss = closure()")
    assert verdict_of(waiter(0), holdout(1, line(3), wrapper)).tier is Tier.STUCK
    assert verdict_of(waiter(0), holdout(1, line(3), step, wrapper)).tier is Tier.SILENT


@pytest.mark.parametrize(
    ("code", "phase"),
    [
        ("x = batch.to(device, non_blocking=True)", Phase.HOST_TO_DEVICE),
        ("batch.cuda()", Phase.HOST_TO_DEVICE),
        ("y = x.to('cpu')", Phase.DEVICE),
        ("if loss.item() > 3:", Phase.DEVICE),
        ("time.sleep(delay.item())", Phase.SCRIPT),
    ],
)
def test_device_calls_are_read_from_the_source(code, phase):
    assert verdict_of(waiter(0), holdout(1, line(3, code), cuda=True)).where[0].phase is phase


@pytest.mark.parametrize(
    ("activity", "works"),
    [
        (Activity(cpu=0.9), True),
        (Activity(cpu=0.05, wakeups=2), True),  # starved of CPU
        (Activity(cpu=0.05, wakeups=900), False),  # polling
        (Activity(io=100), True),
        (Activity(other_io=2000, child_cpu=0.02), False),
        (Activity(other_io=1e6), True),
        (Activity(child_cpu=0.5), True),
        (Activity(socket_io=500, wakeups=5), True),
        (Activity(socket_io=500), False),  # some other thread's
        (Activity(gpu_busy=True, gpu_computing=False), False),
        (Activity(gpu_busy=True, gpu_computing=True), True),
    ],
)
def test_what_counts_as_work(activity, works):
    assert bool(work.doing(rank(0, activity=activity))) is works


def test_nccl_keep_alives_are_no_download():
    assert not work.doing(rank(0, cuda=True, activity=Activity(socket_io=150, wakeups=10)))


def test_a_spinning_data_parallel_worker_is_not_work():
    apply = Frame(f"{TORCH}/nn/parallel/parallel_apply.py", 1, "parallel_apply")
    worker = Thread("Thread-1 (_worker)", (line(4, "x.item()"), apply), cpu=1.0)
    sample = rank(0, apply, line(9), cuda=True, distributed=False)
    sample = replace(sample, threads=(*sample.threads, worker))
    assert not work.doing(sample)
    assert (verdict_of(sample).tier, verdict_of(sample).where[0].line) == (Tier.STUCK, 4)


@pytest.mark.parametrize(
    ("frames", "for_s", "more", "expected"),
    [
        ([ENGINE], 9, {}, Due.NOTHING),
        ([ENGINE], 59, {}, Due.REPORT),
        ([ENGINE], 60, {}, Due.END),
        ([ENGINE], 40, {"gap_s": 9.0}, Due.NOTHING),
        ([ENGINE], 199, {"longest_step_s": 20.0}, Due.REPORT),
        ([ENGINE], 600, {"phase_s": 2.0}, Due.NOTHING),  # it slept, and has only just got here
        ([line(3)], 1780, {}, Due.REPORT),
        ([line(3)], 1790, {}, Due.SAVE),
    ],
)
def test_default_limits(frames, for_s, more, expected):
    assert due(waiter(0, for_s=for_s), holdout(1, *frames, for_s=for_s, **more)) is expected


def test_before_three_steps_stuck_is_treated_as_silent():
    ranks = waiter(0, for_s=600), holdout(1, ENGINE, for_s=600)
    assert due(*(replace(r, steps=2) for r in ranks)) is Due.REPORT


def test_a_collective_that_the_last_rank_has_just_joined_is_not_stuck():
    assert due(waiter(0, for_s=600), replace(waiter(1, for_s=600), waiting_s=0.5)) is Due.NOTHING


def test_work_is_ended_only_by_max_stall():
    ranks = waiter(0, for_s=1799), working(holdout(1, for_s=1799))
    assert due(*ranks, hang_timeout_s=5) is Due.REPORT
    assert due(*ranks, max_stall_s=1000) is Due.END
    assert policy.timeout_is_near(verdict_of(*ranks))


def test_with_no_waiter_the_limit_is_half_an_hour_or_the_groups_longer_timeout():
    locked = line(3, "lock.acquire()")
    assert due(rank(0, locked, for_s=1799, timeout_s=10.0)) is Due.REPORT
    assert due(rank(0, locked, for_s=1800)) is Due.END
    assert due(rank(0, locked, for_s=1800, timeout_s=7200.0)) is Due.REPORT
    assert due(rank(0, line(3, "time.sleep(7200)"), for_s=7000)) is Due.REPORT


def test_a_proof_needs_a_second_look():
    ranks = waiter(0), waiter(1, name="barrier")
    assert (due(*ranks), due(*ranks, held_s=1)) == (Due.NOTHING, Due.END)


def test_the_silent_clock_starts_when_the_work_stops():
    history = RankHistory()
    for now in range(101):
        history.update(now, [rank(0, activity=Activity(cpu=1.0), still_s=0.0)])
    (sample,) = history.update(103, [rank(0)])
    assert (sample.idle_s, sample.quiet_s) == (103, 3)


def test_a_moving_job_is_not_looked_at():
    for ranks, look in (
        ([rank(0, for_s=0.2), rank(1, for_s=99)], DetailLevel.STATUS),
        ([rank(0), rank(1)], DetailLevel.THREADS),
        ([rank(0, for_s=0.2), waiter(1)], DetailLevel.OPS),
    ):
        assert node_summary.detail([node_summary.take(ranks)]) is look
        assert node_summary.detail([node_summary.take([sample]) for sample in ranks]) is look


@pytest.mark.parametrize(
    ("version", "more", "said"),
    [
        ("2.7.1+cu126", {"collectives": None}, "records no gloo"),
        ("2.10.0", {"unread": ("no record of the backend 'mpi'",)}, "backend 'mpi'. So no"),
        ("2.10.0", {"collectives": None}, None),  # a pipeline on gloo makes no collective
        ("2.10.0", {}, None),
        ("9.0.0", {"collectives": None}, "newer than any"),
        ("9.0.0", {"collectives": None, "steps": 0}, None),
        ("9.0.0", {}, None),
    ],
)
def test_a_torch_or_a_backend_that_limits_what_is_seen(version, more, said):
    ranks = [rank(number, world=World("", number, 2), **more) for number in PAIR]
    notices = blind_spots.find(ranks, {"torch": version}, clash=False)
    assert [said in notice.message for notice in notices] == [True] * bool(said)
