"""Run folders: finding the right one, and faults of the disk beneath them."""

import errno
import fcntl
import json
import os
import shutil
import threading

import pytest

from ddpwatch import cli
from ddpwatch.model import UsageError
from ddpwatch.report import run_finder, run_folder
from ddpwatch.report.status import publisher
from tests.support.harness import wait_for
from tests.support.status import staged


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(run_folder, "REQUEST_POLL_S", 0.01)


@pytest.fixture
def stage(tmp_path, monkeypatch):
    with staged(tmp_path / "runs", monkeypatch) as stage:
        stage.start()
        wait_for((stage.run.path / "status.json").exists)
        yield stage


@pytest.fixture
def ended(tmp_path, monkeypatch):
    with staged(tmp_path / "runs", monkeypatch) as stage:
        stage.start()
        stage.finish(124)
    return stage.run.path


def status_of(folder, capsys):
    code = cli.dispatch(["status", "--json", f"--dir={folder}"])
    return code, json.loads(capsys.readouterr().out)


def test_status_asks_for_a_new_reading_at_any_depth(stage, ended, tmp_path, capsys):
    stage.train(7)
    code, status = status_of(tmp_path, capsys)
    assert (code, status["run_id"], status["live"]) == (0, stage.run.id, True)
    assert [rank["step"] for rank in status["ranks"]] == [7, 7]


def test_with_no_live_run_it_tells_of_the_last_and_how_to_see_it(ended, capsys):
    with pytest.raises(UsageError, match=rf"1 ended run.*exit code 124.*status --dir {ended}"):
        cli.dispatch(["top", f"--dir={ended.parent}"])
    code, status = status_of(ended, capsys)
    assert (code, status["state"], status["live"]) == (0, "finished", False)
    with pytest.raises(UsageError, match="that run has ended"):
        cli.dispatch(["snooze", "5m", f"--dir={ended}"])


@pytest.mark.parametrize(("name", "found"), [("nowhere", "no such folder"), (".", "has no runs")])
def test_nothing_there(tmp_path, name, found):
    with pytest.raises(UsageError, match=f"no live run.*{found}.*--dir"):
        cli.dispatch(["status", f"--dir={tmp_path / name}"])


def test_a_stray_argument():
    with pytest.raises(UsageError, match=r"one run, not 'y'"):
        cli.dispatch(["top", "x", "y"])


@pytest.mark.parametrize(
    ("content", "why"),
    [(b'{"schema": 1, "ru', "truncated"), (b'{"schema": 2}', "upgrade"), (b"[]", "Expected")],
)
def test_a_damaged_status_is_refused(ended, content, why):
    (ended / "status.json").write_bytes(content)
    with pytest.raises(UsageError, match=f"can't read.*{why}"):
        cli.dispatch(["status", f"--dir={ended}"])


def test_runs_that_draw_the_same_name_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder.secrets, "token_hex", lambda size: "aa" * size)
    folders = [run_folder.RunFolder(tmp_path) for _ in range(3)]
    run_finder.ask_snooze(folders[1].path, 60)
    wait_for(lambda: folders[1].snooze_left_s() > 0)
    assert [folder.snooze_left_s() > 0 for folder in folders] == [False, True, False]
    for folder in folders:
        folder.close()
    assert not list(tmp_path.iterdir())


def test_where_locks_tell_nothing_a_run_is_live_while_it_writes(ended, monkeypatch):
    (ended / ".live").write_text(run_folder.socket.gethostname())
    assert not run_finder.is_live(ended)
    (ended / ".live").write_text("another-node")
    assert run_finder.is_live(ended)

    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    assert run_finder.is_live(ended)
    for path in ended.iterdir():
        os.utime(path, (0, 0))
    assert not run_finder.is_live(ended)


def test_a_deleted_folder_comes_back_private_and_live(stage):
    wait_for(
        lambda: shutil.rmtree(stage.run.path, ignore_errors=True) or not stage.run.path.exists()
    )
    stage.run.status_requested.set()
    wait_for(lambda: run_finder.is_live(stage.run.path))
    assert stage.run.path.stat().st_mode & 0o077 == 0


def test_a_full_disk_is_one_warning_and_keeps_the_last_status(stage, monkeypatch, capsys):
    failures = []

    def full(_data):
        failures.append(1)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(stage.run, "publish_status", full)
    monkeypatch.setattr(run_finder, "STATUS_TIMEOUT_S", 0.1)
    wait_for(lambda: stage.run.status_requested.set() or len(failures) > 2)
    [warning] = stage.named("write_failed")
    assert "No space left" in warning["message"]
    code, status = status_of(stage.run.path, capsys)
    assert (code, status["stale"], status["run_id"]) == (1, True, stage.run.id)


def test_a_dead_mount_holds_up_neither_ticks_nor_the_exit(tmp_path, monkeypatch):
    blocked, revived = threading.Semaphore(0), threading.Event()

    def dead(*_):
        blocked.release()
        revived.wait()

    for name in ("publish_status", "_take_requests"):
        monkeypatch.setattr(run_folder.RunFolder, name, dead)
    for module in (publisher, run_folder):
        monkeypatch.setattr(module, "CLOSE_TIMEOUT_S", 0.01)
    with staged(tmp_path, monkeypatch) as stage:
        stage.start()
        assert all(blocked.acquire(timeout=60) for _ in range(2))
        stage.train(3)
        stage.finish()
    assert stage.publisher.status().ranks[0].step == 3
    revived.set()
