"""The contents of a ddpwatch.toml, turned into the text that a flag would give each option."""

import datetime
import io
import json
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from ddpwatch import text
from ddpwatch.settings.options import BY_KEY, Option
from ddpwatch.settings.spelling import did_you_mean, plain

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_CURLY_QUOTE = re.compile("[\u2018-\u201f\u00ab\u00bb]")
_ASSIGNMENT = re.compile(r"\s*(?:export +)?([\w-]+)\s*[=:\s]\s*(.*?)(?:\s+#.*)?\s*")


def parse(data: bytes) -> dict[str, str]:
    """By key. Raises a ValueError that gives the cause and the fix, and quotes no secret."""
    # JSON allows the same encodings that editors and PowerShell save: UTF-8, -16 and -32.
    source = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    try:
        document = tomllib.loads(
            source, parse_float=lambda typed: typed.replace("_", "")
        )  # 1.10 may be a name
        entries = list(_entries(document))
    except (ValueError, RecursionError) as error:
        raise ValueError(_syntax_error(source, str(error))) from None
    texts: dict[str, str] = {}
    for name, value in entries:
        option, typed = BY_KEY.get(plain(name)), text.shorten(name, 60)
        if option is None and isinstance(value, dict):
            raise ValueError(f"[{typed}] is not a table of ours; put its keys at the top")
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


def _syntax_error(source: str, message: str) -> str:
    lines = source.rstrip().split("\n")
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", message)
    if not place:
        return 'a value is too long or nested too deeply; write option = "value" on each line'
    number = min(int(place[1] or len(lines)), len(lines))
    reason = text.shorten(message[: place.start()], 80)
    return f"line {number}: {_mistake(lines[number - 1], reason)}"


def _mistake(line: str, reason: str) -> str:
    """The usual mistakes, for which the parser's own reason gives no fix."""
    if re.search("overwrite|twice", reason):
        return "this is set twice; keep one"
    if re.match(r"\s*(;|//)", line):
        return "a comment must start with #"
    code = line.partition(" #")[0]
    if _CURLY_QUOTE.search(code):
        return 'it has curly quotes; type straight ones (") in their place'
    if "\ufffd" in code or "\0" in code:
        return "it has bytes that are not text; save the file as UTF-8"
    outside_quotes = re.sub(r"""'[^']*'|"[^"]*\"""", "", code)
    for char in outside_quotes:
        if not char.isascii() and not char.isalnum():
            name = unicodedata.name(char, "character").lower()
            return f"it has a {name} (U+{ord(char):04X}) outside quotes; type the line again"
    assignment = _ASSIGNMENT.fullmatch(line[:1000])
    if not assignment or not (option := BY_KEY.get(plain(assignment[1]))):
        advice = did_you_mean(assignment[1], BY_KEY) if assignment else ""
        return f'it is not TOML ({reason}); write option = "value"' + (advice and f"; {advice}")
    value = assignment[2].strip("\"',;")
    if option.is_switch:
        return f"it is not TOML; write {option.key} = true, or {option.key} = false"
    if "\\" in value:
        return f"{option.key} has a backslash; put its value in single quotes"
    if option.secret or not value or re.search(r"[\"\[=]", value) or len(value) > 80:
        value = option.metavar
    return f'it is not TOML; write {option.key} = "{value}", with the quotes'
