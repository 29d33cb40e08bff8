"""Each option, and how its text is read."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpwatch import urls
from ddpwatch.settings.durations import parse_duration
from ddpwatch.settings.values import Address, Settings
from ddpwatch.text import shorten

_ADDRESS = re.compile(r"(?:\[([\w:.%]+)\]|([\w.-]*)):(\d{1,5})", re.ASCII)
_SHELL_OPERATOR = re.compile(r"(?<!\S)(?:\|\|?|&&?|\d?>>?\S*|<)(?!\S)|;(?!\S)")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.S)
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off", "none")


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ValueError(f"{shorten(text, 20)!r} is not a count; give 0 to 999999999")
    return int(text)


def _folder(text: str) -> Path:
    if not text:
        raise ValueError("it is empty; name a folder")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        user = text.partition("/")[0]
        raise ValueError(f"{user!r} is not a user's home; give the full path") from None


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
    never = text.strip().lower() in ("off", "none", "never")
    return 0.0 if never else parse_duration(text, zero=True)


def _address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:9400, with a port from 1 to 65535")
    return match[1] or match[2], int(match[3])


def _switch(text: str) -> bool:
    if (word := text.strip().lower()) not in (*_ON, *_OFF):
        raise ValueError(f"{shorten(text, 40)!r} is neither on nor off; write 1 or 0")
    return word in _ON


# These may hold a credential.
_SECRET = ("log_to", "notify", "on_incident", "restart_args", "token")
# These run a command, send data out, or say where weights are saved and loaded.
_GUARDED = (*_SECRET, "metrics", "store", "rescue", "resume_from")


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

    @property
    def field(self) -> str:
        """Returns its attribute of Settings."""
        return f"{self.key}_s" if self.metavar == "T" else self.key

    @property
    def default(self) -> object:
        return getattr(Settings, self.field)

    @property
    def is_switch(self) -> bool:
        return self.parse is _switch

    @property
    def is_folder(self) -> bool:
        return self.parse is _folder

    @property
    def is_list(self) -> bool:
        return self.parse in (_urls, _words, _command)

    @property
    def secret(self) -> bool:
        return self.key in _SECRET

    @property
    def guarded(self) -> bool:
        """Returns True if it is not taken from a file that another user can change."""
        return self.key in _GUARDED

    @property
    def may_be_off(self) -> bool:
        return not self.default or self.is_switch or "off" in self.metavar.split("|")

    def read(self, text: str) -> object:
        """`off` takes back what a variable or a file has set. Raises ValueError."""
        # Rescues are periodic by default, so their period has an `off` of its own.
        unsets = not self.default and self.parse is not _period and self is not TOKEN
        if unsets and text.strip().lower() in ("off", "none"):
            return self.default
        try:
            return self.parse(text)
        except ValueError as error:
            meant_off = unsets and text.strip().lower() in ("", "never", "disabled", *_OFF)
            hint = ". To unset it, write `off`" if meant_off else ""
            raise ValueError(f"{error}{hint}") from None


def _choice(flag: str, choices: str, help: str) -> Option:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in choices.split("|"):
            raise ValueError(f"{shorten(text, 40)!r} is not one of {choices.replace('|', ', ')}")
        return word

    return Option(flag, parse, choices, help)


MAX_RESTARTS = "--max-restarts"
RESTART_ARGS = "--restart-args"
PASS_EXIT_CODE = "--pass-exit-code"
OPTIONS = (
    Option("--dir", _folder, "DIR", "where runs are kept (./ddpwatch-runs)"),
    Option("--name", _text, "NAME", "what to call this run in `runs` and in notifications"),
    Option(MAX_RESTARTS, _count, "N", "how often to restart after a hang or a crash (0)"),
    Option(
        PASS_EXIT_CODE, _switch, "", "under `run`, exit with a failed command's own code, not 1"
    ),
    _choice("--on-hang", "restart|kill|report", "what to do about a hang (restart)"),
    Option("--hang-timeout", parse_duration, "T", "end a job if the awaited rank idles this long"),
    Option("--max-stall", parse_duration, "T", "end a job with no progress, even if it is busy"),
    _choice("--on-overheat", "warn|pause|kill", "what to do about a GPU that is too hot (warn)"),
    _choice("--check-weights", "off|warn|kill", "what to do about ruined weights (warn)"),
    Option("--check-weights-cuda", _switch, "", "check weights that are on a GPU (on)"),
    _choice("--log-format", "auto|console|json", "of events on stderr (console on a terminal)"),
    Option("--log-to", _urls, "URL", "a tcp, syslog+tcp/udp or otlp+http(s) collector; repeatable"),
    Option("--metrics", _address, "HOST:PORT", "serve /metrics, /healthz and /status"),
    Option("--notify", _webhook, "URL", "post verdicts to a webhook, such as Slack's"),
    Option("--on-incident", _command, "COMMAND", "run this with each incident's folder appended"),
    Option("--warm-restart", _switch, "", "keep ranks ready, with torch imported"),
    Option(RESTART_ARGS, _words, "WORDS", "add these to the script's arguments on each restart"),
    Option("--rescue", _folder, "DIR", "keep rescues there, so that the same command goes on"),
    Option("--rescue-every", _period, "T", "write the newest snapshot to disk; 0 never (10m)"),
    Option("--rescue-cuda", _switch, "", "take snapshots of a model on a GPU (on)"),
    Option("--resume-from", _text, "RUN", "go on from that run's rescue, even after an edit"),
    Option("--adapt-trainers", _switch, "", "have Trainer and Lightning resume by themselves (on)"),
    Option("--store", _address, "HOST:PORT", "where nodes meet (MASTER_ADDR, MASTER_PORT + 137)"),
)


# The token has no flag, since any user can read a command line.
TOKEN = Option("--token", _text, "TOKEN", "signs the messages between nodes")
BY_KEY = {option.key: option for option in (*OPTIONS, TOKEN)}
