"""The separate errors in one failure: its causes, and those that its message relays."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ddpwatch.model import Failure, Frame

WRAPPED_HAS_IT = "the wrapped module has it"
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):.*\n")
_FRAME = re.compile(r'^ +File "(.*)", line (\d{1,9}), in (.*)\n(?:    (.*))?', re.M)
_UNINDENTED = re.compile(r"^\S", re.M)
_MODULE = re.compile(r"^(\w+\.)+(?=\w+(:|$))")


class Error(NamedTuple):
    message: str  # as `Type: message`
    calls: str  # as ErrorPattern.matches takes them


def _calls(frames: Sequence[Frame]) -> str:
    places = [f"{frame.file}:{frame.function}" for frame in frames]
    return "\n".join([*places, *(f"> {frame.file}: {frame.code or ''}" for frame in frames[:1])])


def _relayed(traceback: str) -> Error:
    end = _UNINDENTED.search(traceback)
    stack, message = (
        (traceback[: end.start()], traceback[end.start() :]) if end else (traceback, "")
    )
    return Error(_MODULE.sub("", message.strip()), _calls(_frames(stack)))


def _frames(traceback: str) -> list[Frame]:
    found = reversed(_FRAME.findall(traceback))
    return [Frame(file, int(line), function, code or None) for file, line, function, code in found]


def frames_in_worker(failure: Failure) -> list[Frame]:
    """Reads the traceback that a loader's worker has relayed. The raise comes first."""
    own, *tracebacks = _TRACEBACK.split(failure.message)
    return _frames(tracebacks[-1]) if tracebacks and "in DataLoader worker" in own else []


def unwrap(message: str, calls: str = "") -> list[Error]:
    """Returns the errors in a message, the latest first.

    Loader workers, mp.spawn and distributed checkpoints relay whole tracebacks. The source lines
    in those are left out, since they can hold any words.
    """
    own, *tracebacks = _TRACEBACK.split(message)
    return [*map(_relayed, reversed(tracebacks)), Error(own.strip(), calls)]


def errors_in(failure: Failure) -> list[Error]:
    """Returns the script's last error, and then those that led to it, the earliest first."""
    facts = f"\n{WRAPPED_HAS_IT}" if failure.wrapped_has_it else ""
    latest, *earlier = unwrap(f"{failure.type}: {failure.message}", _calls(failure.frames) + facts)
    # The causes' frames are not kept, but the call that had the file is.
    call = failure.file.call if failure.file else ""
    earlier += [error for cause in failure.causes for error in unwrap(cause, call)]
    return [latest, *reversed(earlier)]
