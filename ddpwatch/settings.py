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
    name: str | None = None
    on_hang: str = "restart"
    hang_timeout_s: float | None = None
    max_stall_s: float | None = None
    on_overheat: str = "warn"
    check_weights: str = "warn"
    check_weights_cuda: bool = False
    log_format: str = "auto"
    log_to: tuple[str, ...] = field(default=(), repr=False)
    metrics: Address | None = None
    notify: str | None = field(default=None, repr=False)
    on_incident: str | None = field(default=None, repr=False)
    warm_restart: bool = False
    max_restarts: int = 0  # under `run`; torchrun has its own
    restart_args: tuple[str, ...] = field(default=(), repr=False)
    rescue: Path | None = None
    rescue_every_s: float | None = None
    rescue_cuda: bool = False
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


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        shown = text if len(text) <= 20 else f"{text[:20]}…"
        raise ValueError(f"{shown!r} is not a count; give 0 to 999999999")
    return int(text)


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
    _words(text)
    if _SHELL_OPERATOR.search(_QUOTED.sub("_", text)):
        raise ValueError("no shell runs it; for pipes and the like, write sh -c '... \"$1\"' sh")
    return _text(text)


def _words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError:
        raise ValueError("a quote or an escape is left open; close it") from None


def _period(text: str) -> float:
    return parse_duration(text, zero=True)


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
    parse: Callable[[str], Any]
    metavar: str  # empty for a switch
    help: str

    @property
    def key(self) -> str:
        return self.flag[2:].replace("-", "_")

    @property
    def variable(self) -> str:
        return f"DDPWATCH_{self.key.upper()}"


def _choice(flag: str, choices: str, help: str) -> Option:
    def parse(text: str) -> str:
        if text not in choices.split("|"):
            raise ValueError(f"{text!r} is not one of {choices.replace('|', ', ')}")
        return text

    return Option(flag, parse, choices, help)


MAX_RESTARTS, RESTART_ARGS = "--max-restarts", "--restart-args"
OPTIONS = (
    Option("--dir", _folder, "DIR", "where runs are kept (./ddpwatch-runs)"),
    Option("--name", _text, "NAME", "what to call this run in `runs` and in notifications"),
    Option(MAX_RESTARTS, _count, "N", "how often to restart after a hang or a crash (0)"),
    _choice("--on-hang", "restart|kill|report", "what to do about a hang (restart)"),
    Option("--hang-timeout", parse_duration, "T", "end a job whose holdout stands still this long"),
    Option("--max-stall", parse_duration, "T", "end a job with no progress, even if it is busy"),
    _choice("--on-overheat", "warn|kill", "what to do about a GPU near shutdown (warn)"),
    _choice("--check-weights", "off|warn|kill", "what to do about ruined weights (warn)"),
    Option("--check-weights-cuda", _switch, "", "check weights on a GPU, which none has yet run"),
    _choice("--log-format", "auto|console|json", "of events on stderr (console on a terminal)"),
    Option("--log-to", _urls, "URL", "a tcp, syslog+tcp/udp or otlp+http(s) collector; repeatable"),
    Option("--metrics", _address, "HOST:PORT", "serve /metrics, /healthz and /status"),
    Option("--notify", _webhook, "URL", "post verdicts to a webhook, such as Slack's"),
    Option("--on-incident", _command, "COMMAND", "run this with each incident's folder appended"),
    Option("--warm-restart", _switch, "", "keep ranks ready, with torch imported"),
    Option(RESTART_ARGS, _words, "WORDS", "add these to the script's arguments on each restart"),
    Option("--rescue", _folder, "DIR", "save the last whole step there before a job is stopped"),
    Option("--rescue-every", _period, "T", "and this often; 0 never (10m)"),
    Option("--rescue-cuda", _switch, "", "allow rescues from a GPU, which none has yet run"),
    Option("--store", _address, "HOST:PORT", "where nodes meet (MASTER_ADDR, MASTER_PORT + 137)"),
)


def with_value(word: str) -> str:
    """A switch may be given alone or as `--flag=0`. This turns the first form into the second."""
    alone = any(option.flag == word.replace("_", "-") and not option.metavar for option in OPTIONS)
    return f"{word}=1" if alone else word


def for_argparse(words: Sequence[str]) -> list[str]:
    """As many words. A space keeps the value of --restart-args from being taken for an option."""
    return [
        f" {word}" if before.replace("_", "-") == RESTART_ARGS else with_value(word)
        for before, word in zip(["", *words], words, strict=False)
    ]


def add_value(given: dict[str, str], flag: str, value: str) -> None:
    given[flag] = f"{given[flag]} {value}" if flag == "--log-to" and flag in given else value


def take_option(words: Sequence[str], given: dict[str, str]) -> int:
    """For torchrun's words: if they start with an option of ours, takes it. Returns how many."""
    flag, equals, value = with_value(words[0]).partition("=")
    flag = flag.replace("_", "-")
    if flag == MAX_RESTARTS or all(option.flag != flag for option in OPTIONS):
        return 0
    if not equals and (len(words) < 2 or (words[1].startswith("--") and flag != RESTART_ARGS)):
        raise UsageError(f"{flag} needs a value; see `ddpwatch --help`")
    add_value(given, flag, value if equals else words[1])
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
            values[option.key + "_s" * (option.metavar == "T")] = option.parse(text)
        except ValueError as error:
            raise UsageError(f"{source}: {error}") from None
    # The token has no flag, since any user can read a command line.
    return Settings(**values, token=environ.get("DDPWATCH_TOKEN", "").strip() or None)
