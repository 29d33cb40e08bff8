"""Durations, as people type them."""

import re

from ddpwatch.text import shorten

MAX_S = 1e9
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_UNITS = ("d(?:ays?)?", "h(?:ours?|rs?)?", "m(?:inutes?|ins?)?", "s(?:econds?|ecs?)?")
_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_WITH_UNITS = re.compile("".join(rf"(?:{_NUMBER} ?{unit}\.?,?(?: and)? ?)?" for unit in _UNITS))
# SLURM's [DAYS-]HOURS:MINUTES:SECONDS.
_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9](?:\.[0-9]+)?)")


def parse_duration(text: str, *, zero: bool = False) -> float:
    """Returns seconds. Raises a ValueError that says what to write."""
    typed = repr(shorten(text.strip(), 40))
    text = " ".join(text.lower().split())
    if pair := re.fullmatch(r"([0-9]{1,3}):([0-9]{2})", text):
        first, second = map(int, pair.groups())
        raise ValueError(
            f"{typed} could be hours or minutes; write {first}h{second}m or {first}m{second}s"
        )
    with_unit = f"{text}s" if re.fullmatch(_NUMBER, text) else text
    match = _CLOCK.fullmatch(text) or _WITH_UNITS.fullmatch(with_unit)
    if not text or not match:
        raise ValueError(f"{typed} is not a duration; write 90s, 10min, 1.5h, 1h30m or 01:30:00")
    parts = zip(match.groups(), _SECONDS.values(), strict=True)
    seconds = sum(float(number) * unit for number, unit in parts if number)
    if not (seconds or zero) or seconds > MAX_S:
        raise ValueError(f"{typed} is out of range; give a duration above 0, such as 90s")
    return seconds


def format_duration(seconds: float) -> str:
    """Writes it as parse_duration reads it, exact to the microsecond."""
    parts = []
    for name, unit in _SECONDS.items():
        number, seconds = divmod(seconds, unit) if unit > 1 else (seconds, 0)
        parts.append(f"{number:f}".rstrip("0").rstrip(".") + name)
    return "".join(part for part in parts if part[:-1] != "0") or "0"


def stray_unit(word: str) -> str:
    """Advice, if the shell seems to have split this word from a duration's number."""
    is_unit = re.fullmatch("|".join(_UNITS), word.lower())
    return f"write a duration without a space, as in 10{word}, or quote it" if is_unit else ""
