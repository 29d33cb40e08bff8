import os
import threading

from ddpwatch.probe import files
from ddpwatch.probe.stacks import exceptions, failed_file


def file_of(argument, error=None, fatal=True):
    """What the probe finds if a function that passes for torch.load fails on `argument`."""
    scope = {"error": error or EOFError()}
    exec(compile("def load(f): raise error", "/site/torch/serialization.py", "exec"), scope)
    try:
        scope["load"](argument)
    except Exception as caught:
        return exceptions.failure(caught, fatal)["file"]


def test_the_file_is_measured_however_it_was_given(tmp_path):
    path = tmp_path / "last.pt"
    path.write_bytes(b"PK")
    with path.open("rb") as opened:
        for argument in path, str(path), opened:
            file = file_of(argument)
            assert (file["path"], file["size_bytes"]) == (str(path), 2)
            assert file["changed_since_start"] and file["free_bytes"] > 0
    os.utime(path, (1, 1))
    assert file_of(path)["changed_since_start"] is False


def test_no_code_of_the_scripts_is_run_and_no_url_is_kept():
    touched = []

    class Lazy:
        def __getattr__(self, name):
            touched.append(name)

        def __fspath__(self):
            touched.append("path")

    assert (file_of(Lazy()), touched) == (None, [])
    assert file_of("s3://user:word@bucket/last.pt") is None
    assert file_of("last.pt", fatal=False) is None


def test_an_oserror_names_its_own_file():
    assert file_of(None, OSError(116, "Stale file handle", "/data/a"))["path"] == "/data/a"


def test_a_dead_mount_does_not_hold_the_report_up(monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(failed_file, "_measure", lambda *_: answers.wait())
    monkeypatch.setattr(files, "READ_TIMEOUT_S", 0.01)
    try:
        file = file_of("/mnt/dead/last.pt")
    finally:
        answers.set()
    assert file["path"] == "/mnt/dead/last.pt"
    assert "size_bytes" not in file
