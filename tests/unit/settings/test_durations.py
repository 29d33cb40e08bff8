import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.settings.durations import format_duration, parse_duration

TYPED = {
    90: ["90", "90s", " 90 sec ", "1.5m", "1 min 30 s", "00:01:30", "90 Seconds"],
    600: ["10m", "10min", "10 mins", "10 minutes", "10 min.", "10M", "10\u00a0min", "0:10:00"],
    5400: ["1h30m", "1.5h", "1h 30m", "1 hour and 30 minutes", "1 hr, 30 min", "01:30:00"],
    129600: ["1.5 days", "1d12h", "36 hours", "36:00:00", "1-12:00:00"],
}


@pytest.mark.parametrize("seconds", TYPED)
def test_durations(seconds):
    assert {text: parse_duration(text) for text in TYPED[seconds]} == dict.fromkeys(
        TYPED[seconds], seconds
    )


def test_bad_durations():
    bad = ["", "0", "-5", "5x", "m", "30m1h", "nan", "inf", "1e9", "1,5h", "5ms", "1h30"]
    for text in [*bad, "2 months", "1 0 min", "01:90:00", "00:00:00", "9" * 9999, "99999d"]:
        with pytest.raises(ValueError, match="90s") as caught:
            parse_duration(text)
        assert len(str(caught.value)) < 200


def test_two_numbers_are_not_guessed_at():
    with pytest.raises(ValueError, match="write 1h30m or 1m30s"):
        parse_duration("01:30")


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 99))
def test_units_add_up(hours, minutes, seconds):
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == (hours * 60 + minutes) * 60 + seconds


@settings(max_examples=25)
@given(st.integers(0, 10**10))
def test_a_duration_is_shown_as_it_can_be_typed(milliseconds):
    shown = format_duration(milliseconds / 1000)
    assert parse_duration(shown, zero=True) == pytest.approx(milliseconds / 1000, abs=1e-5)
