"""An exception in a rank, and the stack frames that it shares with threads."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str
    code: str | None = None


@dataclass(frozen=True, slots=True)
class FailedFile:
    """The file that an exception is about, as it was then. `None` means "could not be read"."""

    path: str
    call: str = ""  # the library's function that was loading or saving it, as `file:function`
    size_bytes: int | None = None
    changed_since_start: bool | None = None  # since the rank's process started
    free_bytes: int | None = None  # on its file system
    free_inodes: int | None = None
    size_limit_bytes: int | None = None  # the process's `ulimit -f`, if it has one
    was_missing: bool = False  # the error says that it, or its folder, does not exist
    exists_now: bool = False  # though it was missing
    lookalike: str | None = None  # a new path beside the missing one, with other digits


@dataclass(frozen=True, slots=True)
class Failure:
    type: str
    message: str
    frames: tuple[Frame, ...] = ()  # the raise first
    fatal: bool = False  # it ended the script; otherwise it is still being handled
    causes: tuple[str, ...] = ()  # the exceptions over which it was raised, as `Type: message`
    wraps: bool = False  # it was raised `from` a cause, not merely while one was being handled
    file: FailedFile | None = None
    certain: bool = False  # the script's text makes it so, and every attempt would meet it
    wrapped_has_it: bool = False  # a wrapper lacks the attribute, which its `module` has
