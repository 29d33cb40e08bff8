"""What the probe reads from the source and the variables of a live frame."""

import runpy
import sys
import textwrap
import weakref

import pytest

from ddpwatch.probe import frames, torch_api
from ddpwatch.probe.stacks import exceptions, source, variables


@pytest.fixture
def ask(tmp_path):
    """Runs a script, and answers `question` about its stack where it calls `here()`."""

    def run(question, script, **names):
        answers, path = [], tmp_path / "train.py"

        def here(*_):
            stack = frames.walk(sys._getframe(1))
            answers.append(question([f for f in stack if f.f_code.co_filename == str(path)]))

        path.write_text(textwrap.dedent(script))
        runpy.run_path(str(path), {"here": here, **{k: v(here) for k, v in names.items()}})
        return answers[0]

    return run


@pytest.mark.parametrize(
    ("script", "catches"),
    [
        ("here()", False),
        ("try: here()\nexcept RuntimeError: pass", True),
        ("try: here()\nexcept: pass", True),
        ("def f(): here()\ntry: f()\nexcept (OSError, Exception): print()", True),
        ("import contextlib\nwith contextlib.suppress(RuntimeError):\n here()", True),
        ("try: here()\nexcept KeyError: pass", False),
        ("try: here()\nfinally: pass", False),
        ("try: here()\nexcept Exception:\n print()\n raise", False),
        ("try: here()\nexcept Exception: sys.exit(1)", False),
        ("try: 1 / 0\nexcept Exception: here()", False),
        ("try:\n def f(): here()\nexcept Exception: pass\nf()", False),
    ],
)
def test_whether_a_timeout_is_caught(ask, script, catches):
    assert ask(source.catches_timeout, script) is catches


@pytest.mark.parametrize(
    ("script", "more"),
    [
        ("here()", False),
        ("def main():\n here()\n print('done')\nif True:\n main()", False),
        ("for stage in (1, 2):\n here()", True),
        ("def stage(): here()\nstage()\nstage()", True),
        ("here()\nif False: torch.save(model)", True),
    ],
)
def test_whether_a_script_has_more_to_do(ask, script, more):
    assert ask(source.has_more_to_do, script) is more


@pytest.mark.parametrize(
    ("script", "on_work"),
    [
        ("work.wait()", True),
        ("def f(own): own.wait()\nf(work)", True),
        ("works = [work, work]\nworks[-1].wait()", True),
        ("engine.handle = work\nengine.handle.wait()", True),
        ("irecv = lambda: engine\nirecv().wait()", True),
        ("engine.wait()", False),
        ("work.wait(5)", False),
        ("works = [work, engine]\nworks[-1].wait()", False),
    ],
)
def test_whether_a_wait_is_on_a_work(ask, monkeypatch, script, on_work):
    monkeypatch.setattr(torch_api, "is_work", lambda value: type(value).__name__ == "work")
    kinds = {
        n: lambda here, n=n: type(n, (), {"wait": staticmethod(here)})() for n in ("work", "engine")
    }
    assert (
        ask(lambda s: source.awaits_work(s[0], frames.expression(s[0])), script, **kinds) is on_work
    )


def test_reading_a_frames_variables_keeps_none_alive():
    class Tensor:
        pass

    tensor = Tensor()
    alive = weakref.ref(tensor)
    seen = "tensor" in variables.of(sys._getframe())
    del tensor
    freed = alive() is None
    assert seen and freed


def test_a_chain_ends_at_the_exception_that_the_script_had_got_past():
    try:
        try:
            raise TimeoutError("long ago")
        except TimeoutError as old:
            handled = exceptions.mark(old)
            try:
                raise OSError("lost")
            except OSError:
                raise ValueError("step failed") from None
    except ValueError as error:
        assert exceptions.failure(error, True, handled)["causes"] == ["OSError: lost"]
        assert exceptions.failure(error, True)["causes"] == [
            "OSError: lost",
            "TimeoutError: long ago",
        ]
