import threading

import pytest

from ddpwatch.background import TaskQueue, call_with_deadline, write_atomically


def test_a_late_call_is_left_behind_and_an_error_reaches_the_caller():
    release = threading.Event()
    assert call_with_deadline(release.wait, 0.01, "late") == "late"
    release.set()
    assert call_with_deadline(release.wait, 60, "late") is True
    with pytest.raises(ZeroDivisionError):
        call_with_deadline(lambda: 1 / 0, 60, None)


def test_tasks_run_in_order_and_outlive_one_that_fails():
    tasks, done = TaskQueue(), []
    futures = [tasks.submit(lambda n=n: done.append(6 // n)) for n in (1, 0, 2, 3)]
    futures[-1].result(60)
    assert done == [6, 3, 2]
    assert isinstance(futures[1].exception(), ZeroDivisionError)


@pytest.mark.parametrize(("shared", "mode"), [(False, 0o600), (True, 0o644)])
def test_a_write_that_fails_halfway_leaves_the_old_file_alone(tmp_path, shared, mode):
    path = tmp_path / "file"
    assert write_atomically(path, [b"o", b"ld"], shared=shared).st_size == 3
    with pytest.raises(ZeroDivisionError):
        write_atomically(path, (bytes(1 // n) for n in (1, 0)), shared=shared)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    assert path.stat().st_mode & 0o777 == mode
