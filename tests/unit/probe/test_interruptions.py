"""An error of the script's signal handler is told from an error of the probe's."""

import functools
import signal
import sys

import pytest

from ddpwatch.probe import interruptions


def fail():
    raise ValueError


def named(number, frame):
    signal.signal(number, signal.SIG_DFL)
    fail()


class Stopper:
    def stop(self, number, frame):
        fail()


def given_more(reason, *arguments, code=1):
    fail()


def swallow(action):
    try:
        action()
    except Exception as error:
        interruptions.pass_on(error)


@pytest.mark.parametrize(
    "handler", [named, Stopper().stop, lambda *_: fail(), functools.partial(given_more, "why")]
)
def test_a_handlers_error_is_raised_again(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(ValueError):
            swallow(lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_any_other_error_is_not():
    calls = [fail, lambda: given_more(sys._getframe(), 1), lambda: Stopper().stop(10, None)]
    assert [swallow(call) for call in calls] == [None] * 3
