"""Options, from flags and DDPWATCH_* variables."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpwatch.model import UsageError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?", re.ASCII)


@dataclass(frozen=True)
class Settings:
    dir: Path = Path("ddpwatch-runs")
    on_hang: str = "restart"
    hang_timeout_s: float | None = None
    max_stall_s: float | None = None
    on_overheat: str = "warn"
    log_format: str = "auto"


def parse_duration(text: str, *, zero: bool = False) -> float:
    text = text.strip()
    match = _DURATION.fullmatch(text + "s" if re.fullmatch(_NUMBER, text) else text)
    if not text or not match:
        raise ValueError(f"{text!r} is not a duration; write 90, 90s, 5m, 1h30m or 1.5h")
    units = zip(match.groups(), (86400, 3600, 60, 1), strict=True)
    seconds = sum(float(number) * unit for number, unit in units if number)
    if not (seconds or zero) or seconds > 1e9:
        raise ValueError(f"{text!r} is out of range; give a duration above 0, such as 90s")
    return seconds


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def _folder(text: str) -> Path:
    if not text:
        raise ValueError("it is empty; name a folder")
    return Path(text).expanduser()


@dataclass(frozen=True)
class Option:
    flag: str
    field: str
    parse: Callable[[str], Any]
    metavar: str
    help: str

    @property
    def variable(self) -> str:
        return "DDPWATCH_" + self.flag[2:].replace("-", "_").upper()


OPTIONS = (
    Option("--dir", "dir", _folder, "DIR", "where runs are kept (./ddpwatch-runs)"),
    Option(
        "--on-hang",
        "on_hang",
        _one_of("restart", "kill", "report"),
        "restart|kill|report",
        "what to do about a hang (restart)",
    ),
    Option(
        "--hang-timeout",
        "hang_timeout_s",
        parse_duration,
        "T",
        "end a job whose holdout stands still this long",
    ),
    Option(
        "--max-stall",
        "max_stall_s",
        parse_duration,
        "T",
        "end a job that makes no progress, even if it is busy",
    ),
    Option(
        "--on-overheat",
        "on_overheat",
        _one_of("warn", "kill"),
        "warn|kill",
        "what to do about a GPU near shutdown (warn)",
    ),
    Option(
        "--log-format",
        "log_format",
        _one_of("auto", "console", "json"),
        "auto|console|json",
        "of events on stderr (console on a terminal)",
    ),
)
MAX_RESTARTS = "--max-restarts"  # torchrun's own, which `run` takes too


def take_option(words: Sequence[str], given: dict[str, str], also: str | None = None) -> int:
    """If `words` start with one of our options, add it to `given`. Returns how many it took."""
    flag, equals, value = words[0].partition("=")
    flag = flag.replace("_", "-")  # torchrun accepts both spellings, so its users type both
    if flag != also and all(flag != option.flag for option in OPTIONS):
        return 0
    if not equals and (len(words) < 2 or words[1].startswith("--")):
        raise UsageError(f"{flag} needs a value; see `ddpwatch --help`")
    given[flag] = value if equals else words[1]
    return 1 if equals else 2


def load(given: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    values: dict[str, Any] = {}
    for option in OPTIONS:
        if option.flag in given:
            source, text = option.flag, given[option.flag]
        elif text := environ.get(option.variable, "").strip():
            source = option.variable
        else:
            continue
        try:
            values[option.field] = option.parse(text)
        except ValueError as error:
            raise UsageError(f"{source}: {error}") from None
    return Settings(**values)
