"""`runs`, and `explain` and `status` by a run's name, on runs that the publisher has stored."""

import json
import os
import re
import shutil
import time
from datetime import datetime

import pytest

from ddpwatch import cli
from ddpwatch.model import AlarmEvent, EventName, FinishEvent, UsageError
from ddpwatch.report import job_label, run_folder
from tests.promises import STORED_RUN
from tests.support.events import event
from tests.support.harness import wait_for
from tests.support.status import staged

STORED_ID = "20261226-104048-ef26"
NAN = AlarmEvent(EventName.WEIGHTS_NOT_FINITE, "fc.weight holds NaN; lower the learning rate")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def parent(tmp_path):
    return tmp_path / "ddpwatch-runs"


@pytest.fixture
def store(parent, monkeypatch):
    def store(name, code=0, verdict=None, events=(), below=".", **fields):
        with staged(parent / below, monkeypatch, name=name) as stage:
            stage.start()
            if verdict:
                stage.judge(verdict, "kill")
            for each in events:
                stage.events.emit(each, hold=True)
            if code is not None:
                finish = FinishEvent(EventName.JOB_FINISHED, "", fields, exit_code=code)
                stage.events.emit(finish, hold=True)
        return stage.run.path

    return store


@pytest.fixture
def say(capsys):
    def say(*words):
        capsys.readouterr()
        assert cli.dispatch(list(map(str, words))) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return say


@pytest.mark.parametrize(
    ("code", "verdict", "more", "shown", "cause"),
    [
        (0, None, {}, "finished", None),
        (0, None, {"events": [NAN]}, "ruined", "weights_not_finite"),
        (1, "rank_crashed", {"command_exit_code": 42}, "crashed (1; command 42)", "why"),
        (124, "rank_crashed", {"command_exit_code": 124}, "crashed (124)", "why"),
        (124, "hang_detected", {}, "hung (124)", "why"),
        (122, "rank_crashed", {"events": [NAN]}, "ruined (122)", "why"),
        (75, "job_overheated", {}, "hardware (75)", "why"),
        (143, None, {}, "stopped (143)", None),
        (None, None, {"events": [event("launch_failed", "no")]}, "failed (1)", "launch_failed"),
    ],
)
def test_each_ending(store, say, code, verdict, more, shown, cause):
    store("mine", code, verdict, **more)
    [run] = say("runs", "--json")
    assert (run["ending"], run["cause"], run["live"]) == (shown.split()[0], cause, False)
    assert (run["name"], run["command"]) == ("mine", ["python", "train.py"])
    assert run["exit_code"] == (1 if code is None else code)
    assert f"  {shown}  " in say("runs")


def test_a_run_of_the_first_release_is_listed_and_explained(parent, say):
    shutil.copytree(STORED_RUN, parent / "renamed")
    [run] = say("runs", "--json")
    assert (run["run_id"], run["exit_code"], run["restarts"]) == (STORED_ID, 0, 2)
    assert (run["lost_s"], run["cause"], run["command"][-1]) == (14.03, "exception", "train.py")
    told = say("explain", STORED_ID)
    assert "rank 1 called barrier" in told
    assert '/job/train.py:11  raise ValueError("a bad batch")' in told
    assert len(say("explain", "--json")) == 2


def test_a_name_gives_its_latest_run_and_no_name_the_latest_of_all(store, say, capsys, tmp_path):
    first = store("a", 1)
    second = store("a", events=[NAN], below="slurm-7")
    last = store("b")
    assert [run["run_id"] for run in say("runs", "--json")] == [first.name, second.name, last.name]
    (tmp_path / "a").mkdir()  # its output
    told = say("explain", "a")
    assert f"run {second.name} (a): ruined, exit code 0" in told
    assert NAN.message in told
    assert last.name in say("explain")
    for word, run in (("a", second), (first.name, first), (first, first)):
        assert say("status", word, "--json")["run_id"] == run.name
    with pytest.raises(UsageError, match="no live run"):
        cli.dispatch(["status", "--json"])
    assert json.loads(capsys.readouterr().out)["run_id"] == last.name


def test_of_a_jobs_nodes_the_one_with_the_alarm_is_explained(store, say):
    leader = store("a", events=[NAN]) / "status.json"
    store("a")
    assert NAN.message not in say("explain", "a")  # on one node, it is an earlier job
    leader.write_text(leader.read_text().replace('"node": "host"', '"node": "leader"'))
    assert NAN.message in say("explain", "a")


@pytest.mark.parametrize("command", ["explain", "status"])
def test_a_wrong_name_is_answered_with_the_nearest(store, command):
    with pytest.raises(UsageError, match=r"no run 'baselin' in .*no such folder"):
        cli.dispatch([command, "baselin"])
    store("baseline")
    with pytest.raises(UsageError, match="did you mean 'baseline'"):
        cli.dispatch([command, "baselin"])


DAMAGE = {
    "missing": lambda path: None,
    "empty": lambda path: path.touch(),
    "cut": lambda path: path.write_text('{"schema": 1, "ru'),
    "mistyped": lambda path: path.write_text('{"schema": 1, "run_id": []}'),
    "newer": lambda path: path.write_text('{"schema": 2}'),
    "binary": lambda path: path.write_bytes(b'{"schema": 1, "node": "\xff\x00'),
    "a pipe": os.mkfifo,
    "a folder": os.mkdir,
}


def test_a_damaged_run_hides_no_other_and_its_events_tell_how_it_ended(parent, store, say):
    store("sound")
    for number, damage in enumerate(DAMAGE.values()):
        folder = parent / f"20200101-00000{number}-ab12"
        folder.mkdir()
        (folder / "events.jsonl").write_bytes((STORED_RUN / "events.jsonl").read_bytes() + b"\0{")
        damage(folder / "status.json")
    (folder / "events.jsonl").write_bytes(b"\xff")
    *damaged, lost, sound = say("runs", "--json")
    assert {(r["ending"], r["restarts"], r["cause"], r["lost_s"]) for r in damaged} == {
        ("finished", 2, "exception", 14.03)
    }
    assert [bool(run["error"]) for run in (*damaged, lost, sound)] == [True] * len(DAMAGE) + [False]
    assert (lost["ending"], sound["name"]) == ("unknown", "sound")
    assert len(say("runs").splitlines()) == len(DAMAGE) + 2
    assert "can't read status.json" in say("explain", folder.name)


def test_from_another_host_a_run_is_killed_once_it_has_stopped_writing(parent, say, monkeypatch):
    with staged(parent.with_name("theirs"), monkeypatch) as stage:
        stage.start()
        stage.train(2)
        stage.run.status_requested.set()
        status = stage.run.path / "status.json"
        wait_for(lambda: status.exists() and '"state": "running"' in status.read_text())
        assert say("runs", "--json", "--dir=theirs")[0]["ending"] == "running"
        (run := parent / stage.run.id).mkdir(parents=True)
        shutil.copy(status, run)
    (run / ".live").write_bytes(b"a-container\n" + run_folder.this_machine()[1])
    assert say("runs", "--json")[0]["ending"] == "killed"
    (run / ".live").write_bytes(b"another-host\nanother-kernel")
    for age_s, ending in ((0, "running"), (61, "not_answering"), (121, "killed")):
        for path in run.iterdir():
            os.utime(path, (time.time() - age_s,) * 2)
        (run / ".look").touch()  # a reader's request is no sign of life
        assert say("runs", "--json")[0]["ending"] == ending
    assert "killed outright" in say("explain")


def test_no_runs_is_no_error(say):
    assert (say("runs", "--json"), say("runs")) == ([], "")


def test_a_label_is_masked_and_bounded():
    environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "a\udcff"}
    words = ["train.py", "--hf-token", "hunter2", "a b", "x" * 9999, *["shard"] * 999]
    label = job_label.of_this_job(None, words, environ)
    assert (label.job_id, label.title) == ("7", r"a\udcff")
    assert label.command_line.startswith("train.py --hf-token *** 'a b' ")
    assert len(label.command_line) < 2000


def edit(run, **changes):
    status = json.loads((run / "status.json").read_text())
    status["totals"] |= changes.pop("totals", {})
    (run / "status.json").write_text(json.dumps(status | changes))
    return run


def test_a_job_of_several_nodes_is_one_row_that_its_leader_speaks_for(store, say):
    shared = {"shared_id": "abc", "lost_by_cause": {"signal": 3600.0}, "step": 70}
    leader = edit(store("big", 1, "rank_crashed"), node="a", has_judged=True, **shared)
    edit(store("big", 1, "rank_crashed", [NAN]), node="b", has_judged=False, **shared)
    edit(store("big", 1), node="c", shared_id="abc", attempts=[])
    edit(store("small", 124, "hang_detected"), lost_by_cause={"signal": 1800.0, "sleep": 60.0})
    big, small = say("runs", "--json")
    assert (big["run_id"], big["nodes"], big["step"]) == (leader.name, ["a", "b", "c"], 70)
    assert (big["alarms"], small["run_ids"]) == (["weights_not_finite"], [small["run_id"]])
    assert "3 nodes" in say("runs").splitlines()[1]
    assert say("explain", "big").startswith(f"run {leader.name}")
    assert leader.name in say("top", "big")


def test_the_time_lost_is_totalled_by_cause(store, capsys):
    edit(store("a", 1, "rank_crashed"), lost_by_cause={"signal": 3600.0})
    edit(store("b", 1, "rank_crashed"), lost_by_cause={"sleep": 60.0, "signal": 3600.0})
    cli.dispatch(["runs"])
    assert re.search(r"lost in all: 2\D.* to signal, .* to sleep", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["--failed"], ["old"]),
        (["--name", "new"], ["new"]),
        (["--since", "7d"], ["new"]),
        (["--since", "2020-03-10"], ["old", "new"]),
        (["--since", "2020-03-12T00:00"], ["new"]),
        (["--until", "2020-03-10"], ["old"]),
        (["--until", "2020-03-09"], []),
    ],
)
def test_filters(store, say, monkeypatch, words, names):
    noon = datetime(2020, 3, 10, 12).astimezone().isoformat()
    edit(store("old", 1, "rank_crashed"), timestamp=noon)
    store("new")
    monkeypatch.setenv("DDPWATCH_NAME", "a name for the next run, and no filter")
    assert [run["name"] for run in say("runs", "--json", *words)] == names


@pytest.mark.parametrize("word", ["yesterday", "7", "3/10/2020", ""])
def test_a_filter_that_is_no_date_is_refused(word):
    with pytest.raises(UsageError, match=r"--since: .* write 2026-03-01"):
        cli.dispatch(["runs", "--since", word])
