"""Some instructions, such as a loop's jump back, have no line, and `f_lineno` is then None."""

import sys

import pytest

from ddpwatch.probe import files, frames
from ddpwatch.probe.stacks import awaited, source


@pytest.fixture
def frame(tmp_path):
    path, names = tmp_path / "train.py", {"sys": sys}
    path.write_text("for _ in [1]:\n    found = sys._getframe()\n")
    code = compile(path.read_text(), str(path), "exec")
    if sys.version_info < (3, 11):
        pytest.skip("the table of lines has another format")
    no_location = bytes([0b1_1111_000])  # for one instruction
    exec(code.replace(co_linetable=no_location * (len(code.co_code) // 2)), names)
    assert names["found"].f_lineno is None
    return names["found"]


def test_such_a_frame_has_no_source_and_waits_for_nothing(frame):
    assert files.line(frame.f_code.co_filename, frame.f_lineno) == ""
    assert frames.stack(frame, source=True)[0]["line"] == 0
    assert awaited.read([frame], 10.0) is None


def test_such_a_frame_is_in_no_known_loop(frame):
    assert not source.loop_conditions(frame)
