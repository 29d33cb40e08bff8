"""An exception in a rank, and the stack frames that it shares with threads."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str
    code: str | None = None


@dataclass(frozen=True, slots=True)
class Failure:
    type: str
    message: str
    frames: tuple[Frame, ...] = ()  # the raise first
    fatal: bool = False  # it ended the script; otherwise it is still being handled
    causes: tuple[str, ...] = ()  # the exceptions over which it was raised, as `Type: message`
