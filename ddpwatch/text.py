"""Wording that every layer shares."""

import re
from collections.abc import Iterable, Mapping

# C0 and C1 controls, and the marks that reorder text.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def unicode(text: str) -> str:
    """Text from the operating system, with bytes that were not UTF-8 spelled out."""
    return text.encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """Escapes control characters, so that the text is one line and safe to print on a terminal."""
    return _CONTROL.sub(lambda m: m[0].encode("unicode_escape").decode(), unicode(text))


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """`0, 2, 5-9`, cut short after `most` parts."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [part for run in runs for part in ([run] if len(run) > 2 else [[n] for n in run])]
    shown = ", ".join(f"{p[0]}-{p[-1]}" if len(p) > 1 else str(p[0]) for p in parts[:most])
    rest = sum(map(len, parts[most:]))
    return f"{shown} and {rest} more" if rest else shown


def name_ranks(numbers: Iterable[int], most: int = 8) -> str:
    found = set(numbers)
    return f"{'rank' if len(found) == 1 else 'ranks'} {ranges(found, most)}"


def name_nodes(hosts: Mapping[int, str], most: int = 3) -> str:
    names = [f"node {index} ({shorten(host, 64)})" for index, host in sorted(hosts.items())[:most]]
    rest = len(hosts) - len(names)
    return ", ".join(names) + (f" and {count(rest, 'more node')}" if rest else "")


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "sh")) else "s")
    return f"{number} {noun if number == 1 else plural}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
