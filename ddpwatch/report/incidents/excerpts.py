"""The source around the lines that a verdict points at, read while it is still there."""

import contextlib
import importlib.util
import os
import re
import stat
import textwrap

from ddpwatch import masking, text
from ddpwatch.background import call_with_deadline
from ddpwatch.model import Excerpt, Frame, Verdict, Where
from ddpwatch.report.console import MAX_SITES

BEFORE = 4
AFTER = 2
MAX_BYTES = 2 << 20
READ_TIMEOUT_S = 0.5
# A line nearby is only context, so more of it is masked than of a line in a stack: all strings
# beside a word that hints at a secret, and anything that looks like a key.
_HINT = re.compile(r"token(?!iz|s\b)|secret|passw|credential|key\b|auth|login", re.I)
_STRING = re.compile(r"""(['"])(?:\\.|(?!\1).)+\1(?!\])""")
_OPAQUE = re.compile(
    r"""(?<=['"])(?=[^'"]*\d)(?=[^'"]*[a-z])[\w+=-]{12,}(?=['"])|[a-z\d+/]{48,}""", re.I
)


def _source(file: str) -> list[str]:
    """The path comes from another process, perhaps on another node, so it may name anything."""
    status = os.stat(file)
    # Files in /proc and /sys are regular too. They give no size, or are not named like a script.
    if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= MAX_BYTES:
        return []
    with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as source:
        data = source.read(status.st_size)
    if not file.endswith(".py") and not re.match(rb"#![^\n]*python", data):
        return []
    return importlib.util.decode_source(data).split("\n")


def _masked(line: str, before: str) -> str:
    line = masking.redact(line[:1000])
    continued = before.rstrip().endswith(("(", "=", "\\")) and _HINT.search(before)
    if continued or _HINT.search(line):
        line = _STRING.sub(rf"\1{masking.MASK}\1", line)
    return _OPAQUE.sub(masking.MASK, line)


def source_of(place: Where | Frame, pid: int | None) -> list[str]:
    """Returns the lines of its file, if this machine has the file that the rank ran. May block.

    `pid` is one of the ranks, whose files may be those of another container.
    """
    for root in ("", f"/proc/{pid}/root") if pid else ("",):
        with contextlib.suppress(OSError, ValueError, SyntaxError, LookupError):
            source = _source(root + place.file)
            # A file that was edited since, or another node's of the same name, would mislead.
            if (
                place.line > 0
                and masking.redact(source[place.line - 1].strip()[:300]) == place.code
            ):
                return source
    return []


def _excerpt(where: Where, source: list[str]) -> Excerpt:
    pointed = source[where.line - 1]
    first = max(1, where.line - BEFORE)
    lines = [
        pointed[: len(pointed) - len(pointed.lstrip())] + (where.code or "")
        if number == where.line
        else _masked(source[number - 1], source[max(0, number - 2)][:1000])
        for number in range(first, min(len(source), where.line + AFTER) + 1)
    ]
    lines = textwrap.dedent("\n".join(lines).expandtabs(4)).rstrip().split("\n")
    return Excerpt(where.file, where.line, first, tuple(text.shorten(x, 300) for x in lines))


def capture(verdict: Verdict, pid: int | None = None) -> tuple[Excerpt, ...]:
    """Returns the excerpts that can be read in time, since the script's mount may be hung."""
    locations = {(w.file, w.line): w for site in verdict.sites[:MAX_SITES] if (w := site.where)}
    found: list[Excerpt] = []

    def read() -> None:
        for where in locations.values():
            if where.code and (source := source_of(where, pid)):
                found.append(_excerpt(where, source))

    call_with_deadline(read, READ_TIMEOUT_S, None)
    return tuple(found)
