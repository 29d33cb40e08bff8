"""Options, from flags and DDPWATCH_* variables."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddpwatch import urls
from ddpwatch.model import UsageError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?", re.ASCII)
_ADDRESS = re.compile(r"(?:\[([\w:.%]+)\]|([\w.-]*)):(\d{1,5})", re.ASCII)
_SHELL_OPERATOR = re.compile(r"(?<!\S)(?:\|\|?|&&?|\d?>>?\S*|<)(?!\S)|;(?!\S)")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.S)
_SWITCH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

Address = tuple[str, int]


@dataclass(frozen=True)
class Settings:
    dir: Path = Path("ddpwatch-runs")
    on_hang: str = "restart"
    hang_timeout_s: float | None = None
    max_stall_s: float | None = None
    on_overheat: str = "warn"
    log_format: str = "auto"
    log_to: tuple[str, ...] = field(default=(), repr=False)
    metrics: Address | None = None
    notify: str | None = field(default=None, repr=False)
    on_incident: str | None = field(default=None, repr=False)
    warm_restart: bool = False
    store: Address | None = None
    token: str | None = field(default=None, repr=False)

    @property
    def secrets(self) -> set[str]:
        """What must not be repeated, even if the job quotes it."""
        found = {self.token} if self.token else set()
        for url in self.log_to:
            found |= urls.parse(url, urls.COLLECTORS).secrets
        if self.notify:
            found |= {self.notify, *urls.parse(self.notify, urls.WEBHOOKS).secrets}
        return found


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


def parse_restarts(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        shown = text if len(text) <= 20 else f"{text[:20]}…"
        raise UsageError(f"{MAX_RESTARTS}: {shown!r} is not a count; give 0 to 999999999")
    return int(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def _folder(text: str) -> Path:
    if not text:
        raise ValueError("it is empty; name a folder")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        user = text.partition("/")[0]
        raise ValueError(f"{user!r} is no user's home; give the folder's full path") from None


def _text(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty; give a value, or leave it out")
    return text.strip()


def _urls(text: str) -> tuple[str, ...]:
    """Repeats of the flag, or a variable's list. A comma may also be part of a URL."""
    found = re.split(r"[\s,]*\s[\s,]*|,(?=[\w+]+://)", _text(text.strip().strip(",")))
    for number, url in enumerate(found, 1):
        try:
            urls.parse(url, urls.COLLECTORS)
        except ValueError as error:
            which = f" (URL {number} of {len(found)})" if len(found) > 1 else ""
            raise ValueError(f"{error}{which}") from None
    return tuple(dict.fromkeys(found))


def _webhook(text: str) -> str:
    urls.parse(_text(text), urls.WEBHOOKS)
    return text.strip()


def _command(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError:
        raise ValueError("a quote or an escape is left open; close it") from None
    if _SHELL_OPERATOR.search(_QUOTED.sub("_", text)):
        raise ValueError("no shell runs it; for pipes and the like, write sh -c '... \"$1\"' sh")
    return _text(text)


def _address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:9400, with a port from 1 to 65535")
    return match[1] or match[2], int(match[3])


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError(f"{text!r} is neither 1 nor 0")
    return _SWITCH[text.lower()]


@dataclass(frozen=True)
class Option:
    flag: str
    field: str
    parse: Callable[[str], Any]
    metavar: str  # empty for a switch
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
    Option(
        "--log-to",
        "log_to",
        _urls,
        "URL",
        "send events to tcp://, syslog+tcp://, syslog+udp:// or otlp+http(s)://; repeatable",
    ),
    Option("--metrics", "metrics", _address, "HOST:PORT", "serve /metrics, /healthz and /status"),
    Option("--notify", "notify", _webhook, "URL", "post verdicts to a webhook, such as Slack's"),
    Option(
        "--on-incident",
        "on_incident",
        _command,
        "COMMAND",
        "run this for each incident, with its folder as the last argument",
    ),
    Option("--warm-restart", "warm_restart", _switch, "", "keep ranks ready, with torch imported"),
    Option(
        "--store",
        "store",
        _address,
        "HOST:PORT",
        "where nodes meet under run and sidecar (MASTER_ADDR, MASTER_PORT + 137)",
    ),
)
MAX_RESTARTS = "--max-restarts"  # torchrun's own, which `run` takes too


def take_option(words: Sequence[str], given: dict[str, str], also: str | None = None) -> int:
    """If `words` start with one of our options, add it to `given`. Returns how many it took."""
    flag, equals, value = words[0].partition("=")
    flag = flag.replace("_", "-")  # torchrun accepts both spellings, so its users type both
    option = next((option for option in OPTIONS if option.flag == flag), None)
    if option is None and flag != also:
        return 0
    if option and not option.metavar and not equals:
        equals, value = "=", "1"
    if not equals and (len(words) < 2 or words[1].startswith("--")):
        raise UsageError(f"{flag} needs a value; see `ddpwatch --help`")
    value = value if equals else words[1]
    repeated = option and option.parse is _urls and flag in given
    given[flag] = f"{given[flag]} {value}" if repeated else value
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
    # The token has no flag, since any user can read a command line.
    return Settings(**values, token=environ.get("DDPWATCH_TOKEN", "").strip() or None)
