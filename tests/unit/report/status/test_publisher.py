"""The run's state, its accounts of time, and the closing summary."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.model import GpuSample, RankSample, Snapshot, State, Tier
from ddpwatch.report.status.goodput import Goodput
from tests.support.events import event, verdict_event
from tests.support.status import SILENT, staged


@pytest.fixture
def stage(tmp_path, monkeypatch):
    with staged(tmp_path, monkeypatch) as stage:
        stage.start()
        yield stage


def test_time_lost_runs_from_the_last_progress_to_the_next_attempts_first(stage):
    stage.tick(10, steps=1)
    stage.train(30)
    stage.stall(12)
    stage.judge("stall_detected", "report")
    stage.stall(3)
    stage.judge("hang_detected", "restart", tier="deadlock")
    assert stage.publisher.status().state == "restarting"
    stage.now += 1
    stage.start(1)
    stage.tick(4, steps=1)
    stage.train(40)
    summary = stage.finish()
    assert (summary["attempts"], summary["incidents"]) == (2, 1)
    assert summary["causes"] == ["1 × deadlock (why), rank 1 at train.py:7"]
    assert (summary["lost_s"], summary["training_s"], summary["training_share"]) == (20, 70, 0.7)
    assert summary["message"].startswith("2 attempts; 20 s lost; training 70% of 100 s")
    attempts = stage.publisher.status().attempts
    assert [(a.outcome, a.steps) for a in attempts] == [("hung", 31), ("succeeded", 41)]


def test_an_evaluation_or_a_pause_is_no_trouble(stage):
    stage.train(11)
    stage.stall(50, replace(SILENT, tier=Tier.WORKING))
    stage.judge("stall_detected", "report", tier="working")
    status = stage.publisher.status()
    assert (status.state, status.ranks[1].role) == ("working", "working")
    stage.tick(0, steps=1)
    stage.tick(0, pause="a debugger")
    assert stage.publisher.status().state == "paused"
    stage.tick(500, steps=1)
    stage.tick(0, pause="snoozed")
    stage.train(5, pause="snoozed")
    assert stage.finish() is None
    totals = stage.publisher.status().totals
    assert (totals.lost_s, totals.training_s, totals.paused_s) == (0, 65, 500)


def test_a_stall_is_lost_time_though_some_counters_move_on(stage):
    stage.train(3)
    for seconds in range(2, 22):
        stage.tick(1, steps=1, verdict=replace(SILENT, stalled_s=seconds, quiet_s=seconds))
    stage.judge("hang_detected", "report")
    assert stage.publisher.status().state == "hung"
    stage.train(2)
    assert stage.publisher.status().state == "running"
    assert stage.finish()["lost_s"] == 21


def test_a_job_that_never_made_progress_has_no_share(stage):
    stage.tick(5)
    stage.judge("rank_crashed", "kill", tier="crash", culprits=())
    summary = stage.finish(1)
    assert (summary["lost_s"], summary["training_share"]) == (5, None)
    assert summary["causes"] == ["1 × crash (why)"]


def test_many_causes_are_counted_and_the_commonest_named(stage):
    for attempt in range(1, 9):
        stage.judge("rank_crashed", "restart", culprits=(max(attempt, 2),))
        stage.start(attempt)
    summary = stage.finish()
    assert summary["causes"][0] == "2 × silent (why), rank 2 at train.py:7"
    assert (summary["causes"][5:], summary["incidents"]) == (["2 more"], 8)


def test_no_rank_is_named_until_the_stall_is_old_enough(stage):
    stage.train(3)
    stage.stall(2)
    status = stage.publisher.status()
    assert (status.state, status.verdict, status.stalled_s) == ("running", None, 2)
    stage.stall(20, gap_s=8)
    assert stage.publisher.status().verdict is None
    stage.stall(20, replace(SILENT, culprits=(9,), summary="rank 9 raised token=hunter2"))
    status = stage.publisher.status()
    assert (status.state, status.verdict.culprits) == ("stalled", (9,))  # on another node
    assert [rank.role for rank in status.ranks] == ["waiting", None]
    assert "hunter2" not in status.verdict.summary


def test_a_sidecar_waits_between_trainers_and_counts_that_as_lost(tmp_path, monkeypatch):
    with staged(tmp_path, monkeypatch) as stage:
        stage.events.emit(event("sidecar_started", "waiting"))
        assert stage.publisher.status().state == "waiting"
        stage.start()
        stage.tick(1, ranks=0)
        stage.train(2)
        stage.judge("hang_detected", "kill")
        assert stage.publisher.status().state == "stopping"
        stage.finish(124)
        stage.now += 40
        status = stage.publisher.status()
        assert (status.state, status.ranks, status.exit_code) == ("waiting", (), None)
        stage.start(1)
        stage.train(3)
        assert stage.publisher.status().state == "running"
        stage.finish(0)
        stage.now += 1000
    status = stage.publisher.status()
    assert (status.state, status.totals.lost_s, status.totals.training_s) == ("finished", 41, 3)


def test_step_time_is_finer_than_a_tick(stage):
    for tick in range(60):
        stage.tick(0.25, steps=int(tick * 0.25 / 0.4) - stage.steps)
    assert stage.publisher.status().ranks[0].step_s == pytest.approx(0.4, abs=0.02)


def test_a_stray_context_on_gpu_0_is_not_a_ranks_gpu(stage):
    gpus = (GpuSample(0, "GPU-a", temperature_c=90), GpuSample(1, "GPU-b", temperature_c=40))
    uuids = (("a",), ("a", "b"), ())
    ranks = tuple(RankSample(n, State.RUNNING, gpu_uuids=u) for n, u in enumerate(uuids))
    stage.publisher.show(Snapshot(ranks, gpus), None, None)
    assert [rank.gpu for rank in stage.publisher.status().ranks] == [0, 1, None]


def test_each_fault_in_the_board_is_one_warning_and_never_reaches_the_loop(tmp_path, monkeypatch):
    with staged(tmp_path, monkeypatch) as stage:
        for _ in range(3):
            stage.events.emit(replace(verdict_event("hang_detected", "kill"), incident=None))
            stage.publisher.show(Snapshot((None,)), None, None)
    messages = [event["message"] for event in stage.named("watchdog_error")]
    assert len(messages) == len(set(messages)) == 3


MOVES = st.sampled_from(["progress", "lose", "fail", "succeed", "pause", "resume"])


@given(st.lists(st.tuples(MOVES, st.integers(0, 1000))))
def test_counters_never_fall_and_no_second_counts_twice(moves):
    accounts, now = Goodput(0), 0
    before = accounts.totals(0)
    for move, seconds in moves:
        now += seconds
        if move in ("pause", "resume"):
            accounts.pause(now, move == "pause")
        elif move in ("fail", "succeed"):
            accounts.end_attempt(now, failed=move == "fail")
        else:
            accounts.lose() if move == "lose" else accounts.progress(now)
        after = accounts.totals(now)
        assert after.lost_s >= before.lost_s
        assert after.training_s >= before.training_s
        assert after.lost_s + after.training_s + after.paused_s <= after.duration_s == now
        assert 0 <= (after.training_share or 0) <= 1
        before = after
