import signal

import pytest

from ddpwatch.jobs import signals as module


@pytest.fixture
def signals():
    installed = module.Signals()
    yield installed
    installed.uninstall()


@pytest.mark.parametrize(
    ("number", "slurm", "age_s", "stops"),
    [
        (signal.SIGUSR1, False, 5, True),
        (signal.SIGUSR2, True, 300, True),
        (signal.SIGUSR1, False, 300, False),
        (signal.SIGUSR1, True, 3600, False),
        (signal.SIGWINCH, True, 0, False),
    ],
)
def test_a_failure_soon_after_a_warning_is_a_stop(
    signals, monkeypatch, number, slurm, age_s, stops
):
    monkeypatch.setattr(module.os, "environ", {"SLURM_JOB_ID": "7"} if slurm else {})
    monkeypatch.setattr(module.time, "monotonic", lambda: 0.0)
    signals.note(number)
    assert (signals.take_others(), signals.stops) == ([number], [])
    monkeypatch.setattr(module.time, "monotonic", lambda: age_s)
    signals.failure_obeys_warning()
    assert (signals.stops, signals.delivered) == ([number] * stops, stops)


def test_a_real_stop_outranks_a_warning(signals):
    signal.raise_signal(signal.SIGUSR1)
    signals.take_others()
    signal.raise_signal(signal.SIGTERM)
    signals.failure_obeys_warning()
    assert (signals.stops, signals.delivered) == ([signal.SIGTERM], False)
