"""The contents of a ddpwatch.toml, turned into the text that a flag would give each option."""

import datetime
import io
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ddpwatch import text
from ddpwatch.settings.options import BY_KEY, Option
from ddpwatch.settings.spelling import did_you_mean, plain

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_HINT = 'write option = "value" on each line, with straight quotes'


def parse(data: bytes) -> dict[str, str]:
    """Returns the values by key.

    Raises a ValueError that gives the cause and the fix, and quotes no secret.
    """
    if b"\0" in data:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8")
    source = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()
    try:
        document = tomllib.loads(
            source, parse_float=lambda typed: typed.replace("_", "")
        )  # 1.10 may be a name
        entries = list(_entries(document))
    except (ValueError, RecursionError) as error:
        raise ValueError(_syntax_error(str(error))) from None
    texts: dict[str, str] = {}
    for name, value in entries:
        option = BY_KEY.get(plain(name))
        typed = text.shorten(name, 60)
        if option is None and isinstance(value, dict):
            raise ValueError(f"[{typed}] is not a known table; put its keys at the top")
        if option is None:
            advice = did_you_mean(name, BY_KEY) or "the keys are the options of `ddpwatch --help`"
            raise ValueError(f"unknown key {typed!r}; {advice}")
        if option.key in texts:
            raise ValueError(f"{option.key} is set twice; keep one")
        # TOML 1.1 takes a bare 01:30 for 01:30:00, though minutes and seconds may be meant.
        if isinstance(value, datetime.time) and f"{value:%H:%M:%S}" not in source:
            value = f"{value:%H:%M}"
        texts[option.key] = _as_text(option, value)
        if re.search("[\0\ufffd]", texts[option.key]):
            raise ValueError(f"{option.key} has bytes that are not text; save the file as UTF-8")
    return texts


def _entries(table: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Keys may stand at the top, under [ddpwatch], or under [tool.ddpwatch]."""
    for name, value in table.items():
        if name.lower() in ("tool", "ddpwatch") and isinstance(value, dict):
            yield from _entries(value)
        else:
            yield name, value


def _as_text(option: Option, value: object) -> str:
    if isinstance(value, bool):
        if option.is_switch or (option.may_be_off and not value):
            return "on" if value else "off"
    elif isinstance(value, list):
        if option.is_list and all(type(item) in (str, int) for item in value):
            return (" ".join if option.key == "log_to" else shlex.join)(map(str, value))
    elif not isinstance(value, dict):
        return str(value)
    kind = str(value).lower() if isinstance(value, bool) else "a list or table like this one"
    wanted = "true" if option.is_switch else f'"{option.metavar}"'
    raise ValueError(f"{option.key} can't be {kind}; write {option.key} = {wanted}")


def _syntax_error(message: str) -> str:
    """The parser's message has its reason and the line. It quotes keys, and never a value."""
    if not re.search(r"\(at (line \d+, column \d+|end of document)\)$", message):
        message = "a value is too long or nested too deeply"
    return f"it is not TOML: {text.shorten(message, 200)}; {_HINT}"
