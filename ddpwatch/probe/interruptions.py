"""Lets an exception through if one of the script's signal handlers has raised it.

Python runs a handler wherever the main thread happens to be, and that may be in a hook of ours.
The hooks swallow their own errors, but the script is waiting for this one.
"""

from __future__ import annotations

from types import FrameType

from .stacks import variables

_CO_VARARGS = 4  # as in `inspect`, which is slow to import


def _handles_signal(frame: FrameType, caller: FrameType) -> bool:
    """A handler is given a signal's number, and the very frame that the signal has interrupted."""
    code = frame.f_code
    values = variables.of(frame)
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & _CO_VARARGS:
        others = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += others if type(others) is tuple else ()
    pairs = zip(arguments, arguments[1:])
    return any(isinstance(number, int) and given is caller for number, given in pairs)


def pass_on(error: BaseException) -> None:
    """Raises `error` again if it came from a signal handler. Call it before swallowing one."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        if _handles_signal(entry.tb_next.tb_frame, entry.tb_frame):
            raise error
        entry = entry.tb_next
