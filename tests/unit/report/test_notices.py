"""What --notify tells of a run, from its real status."""

from dataclasses import replace
from pathlib import Path

import pytest

from ddpwatch.model import AlarmEvent, EventName
from ddpwatch.report.hooks import notices
from ddpwatch.report.hooks.payload import payload
from tests.support.events import event, verdict_event
from tests.support.status import staged


class Listener:
    """Calls Notices as the webhook does, and keeps the posts."""

    def __init__(self, stage, sidecar=False):
        self.stage, self.notices, self.posts = stage, notices.Notices(sidecar=sidecar), []

    def keep(self, notice):
        self.posts += [payload(notice, self.stage.publisher.status())] if notice else []
        return notice

    def judge(self, action, culprit=1, name="rank_crashed", **changes):
        verdict = verdict_event(name, action, culprits=(culprit,))
        self.stage.events.emit(verdict, hold=True)
        incident, status = replace(verdict.incident, **changes), self.stage.publisher.status()
        return self.keep(self.notices.of_verdict(self.stage.now, status, Path("i"), incident))

    def follow_up(self, exiting=False):
        status = self.stage.publisher.status()
        self.keep(self.notices.follow_up(self.stage.now, status, exiting=exiting))

    def restart(self, seconds):
        self.stage.start(self.stage.events.identity.attempt + 1)
        for _ in range(seconds):
            self.stage.train(1)
            self.follow_up()

    def exit(self, code):
        self.stage.finish(code)
        self.follow_up(exiting=True)
        return [(post["action"], post["outcome"], post["exit_code"]) for post in self.posts]


@pytest.fixture
def run(tmp_path, monkeypatch):
    with staged(tmp_path, monkeypatch, name="llama") as stage:
        stage.start()
        yield Listener(stage)


def test_a_run_without_trouble_posts_nothing(run):
    run.restart(40)
    assert run.exit(0) == []


@pytest.mark.parametrize(("code", "outcome"), [(0, "finished"), (143, "stopped"), (1, "gave_up")])
def test_a_restart_is_followed_by_the_recovery_and_the_ending(run, code, outcome):
    run.judge("restart")
    run.restart(70)
    assert run.exit(code) == [
        ("restart", None, None),
        (None, "recovered", None),
        (None, outcome, code),
    ]
    assert all(post["text"].startswith("ddpwatch: `llama`: ") for post in run.posts)
    assert "rank 1 at train.py:7" in run.posts[-1]["text"]


def test_a_crash_loop_is_two_posts_and_never_seems_to_recover(run):
    for number in range(5):
        run.judge("restart", outcome=f"restarting ({number} of 5)")
        run.restart(20)
    run.judge("kill")
    assert run.exit(1) == [("restart", None, None), ("kill", "gave_up", 1)]
    assert "4 more verdicts" in run.posts[-1]["text"]


def test_different_verdicts_are_limited_by_the_hour(run):
    for culprit in range(20):
        run.judge("restart", culprit)
    assert len(run.posts) == notices.MAX_VERDICTS
    run.stage.now += notices.REPEAT_AFTER_S
    assert run.judge("restart").untold == 20 - notices.MAX_VERDICTS


def test_a_verdict_that_was_not_delivered_is_told_the_next_time(run):
    run.notices.undelivered(run.judge("restart"))
    assert run.judge("restart")


def test_a_slow_shutdown_does_not_hold_the_last_verdict_back(run):
    run.judge("kill", name="hang_detected")
    run.stage.now += notices.HOLD_S
    run.follow_up()
    assert run.exit(124) == [("kill", None, None), (None, "gave_up", 124)]


def test_a_withdrawn_verdict_is_not_giving_up(run):
    run.judge("kill", name="hang_detected")
    run.stage.events.emit(event("verdict_withdrawn"), hold=True)
    run.judge("report", name="stall_detected")
    assert run.exit(0) == [("report", None, None), (None, "finished", 0)]


def test_a_follower_leaves_the_whole_story_to_the_leader(run):
    run.judge("restart", leader="node0")
    run.restart(40)
    run.keep(run.notices.of_alarm(0, AlarmEvent(EventName.DISK_RUNNING_OUT, "full soon")))
    run.judge("kill", leader="node0")
    run.exit(1)
    assert [post["alarm"] for post in run.posts] == ["disk_running_out"]


def test_a_success_with_ruined_weights_says_so(run):
    run.stage.events.emit(alarm := AlarmEvent(EventName.WEIGHTS_NOT_FINITE, "NaN"), hold=True)
    run.notices.of_alarm(0, alarm)
    assert run.exit(0) == [(None, "finished", 0)]
    assert "but had 1 alarm" in run.posts[0]["text"]


def test_a_sidecar_never_gives_up(run):
    run = Listener(run.stage, sidecar=True)
    run.stage.events.emit(event("sidecar_started"), hold=True)
    run.judge("kill")
    assert run.exit(1) == [("kill", None, None)]
    run.restart(3)
    run.stage.finish(0)
    run.follow_up()
    assert [post["outcome"] for post in run.posts] == [None, "finished"]
