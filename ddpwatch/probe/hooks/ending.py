"""How the script ended: its exit code, and the exception behind it."""

from __future__ import annotations

import errno
import functools
import os
import sys
import threading
from types import FrameType
from typing import Any, Callable, NoReturn

from .. import frames
from ..protocol import Report
from ..stacks import exceptions, source
from ..system import limits


class NotingExit:
    """Stands in for sys.exit, which mp.spawn and many scripts call in place of their exception.

    It is an object because a function, unlike the builtin, binds as a method in a class.
    """

    def __init__(self, note: Callable[[object], None]) -> None:
        self._note = note
        self._exit = sys.exit
        functools.update_wrapper(self, sys.exit)

    def __call__(self, status: Any = None, /) -> NoReturn:
        self._note(status)
        self._exit(status)

    def __reduce__(self) -> str:
        return "exit"


def shutting_down(main: FrameType | None) -> bool:
    return getattr(threading, "_SHUTTING_DOWN", False) or any(
        frame.f_code.co_name == "_exit_function" for frame in frames.walk(main)
    )


def _out_of_descriptors() -> bool:
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError as error:
        return error.errno == errno.EMFILE
    return False


def _fatal(error: BaseException, handled: object) -> Report:
    places = exceptions.raised_in(error)
    return {
        "failure": exceptions.failure(error, True, handled),
        "position": frames.position(frame for frame, _ in places),
        "in_loop": source.in_loop(places),
    }


class Ending:
    """Keeps what sys.exit and an uncaught exception say, for the reports made at exit."""

    def __init__(self) -> None:
        self._facts: Report = {}
        self._progress = 0
        self._uncaught = False
        self.handled: object = None  # marks the exception being handled at the last progress

    def note_exit(self, status: object, progress: int) -> None:
        code = status & 0xFF if isinstance(status, int) else int(status is not None)
        error = sys.exc_info()[1]
        stack = frames.stack(sys._getframe(), source=bool(code))
        repeated = self._facts.get("exit_code") == code
        if repeated and stack and "multiprocessing" in stack[0]["file"]:
            return  # multiprocessing repeats the call, further from the cause
        self._facts = {"exit_code": code}
        self._progress = progress
        past = self.handled is not None and exceptions.mark(error) == self.handled
        if code and error is not None and not isinstance(error, SystemExit) and not past:
            self._facts.update(_fatal(error, self.handled))
        elif code:
            failure = exceptions.failure(SystemExit(status), fatal=True)
            self._facts["failure"] = {**failure, "frames": stack}
            self._facts["position"] = frames.position(frames.walk(sys._getframe()))

    @property
    def failed(self) -> bool:
        return hasattr(sys, "last_value") or bool(self._facts.get("exit_code"))

    def describe(self, progress: int) -> Report:
        error = getattr(sys, "last_value", None)
        if isinstance(error, BaseException) and not self._uncaught:
            # Debuggers set last_value too; an uncaught exception reached the outermost frame.
            places = exceptions.raised_in(error)
            if not places or places[-1][0].f_back is None:
                self._uncaught = True
                # The script is dead, but its frames keep its files open, and a report needs one.
                if _out_of_descriptors():
                    limits.allow_more_files()
                self._facts = _fatal(error, self.handled)
                self._facts["exit_code"] = 1
        # If training went on after sys.exit, the script caught the SystemExit.
        return self._facts if self._uncaught or progress == self._progress else {}
