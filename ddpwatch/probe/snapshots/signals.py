"""Holds back a signal that would kill the rank, so that it can take a snapshot first.

A Python handler would not run while the main thread is blocked, and the script would see it. So
the handler is libc's `sigignore`. That absorbs any repeats, as from both a scheduler and the
launcher, and the changed disposition shows that the signal came.
"""

from __future__ import annotations

import ctypes
import os
import signal

STOPS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_DEFAULT, _IGNORED = None, 1
_SA_RESTART = 0x10000000
_libc = ctypes.PyDLL(None)
_SIGIGNORE = ctypes.cast(getattr(_libc, "sigignore", 0), ctypes.c_void_p).value
_holding: set[int] = set()


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


def _current(number: int) -> _SignalAction:
    action = _SignalAction()
    _libc.sigaction(number, None, ctypes.byref(action))
    return action


def _set(number: int, handler: int | None) -> None:
    action = _SignalAction(handler=handler, flags=_SA_RESTART)
    _libc.sigaction(number, ctypes.byref(action), None)


def hold() -> None:
    """Holds the signals that have no handler. A script that sets one later has the last word."""
    for number in map(int, STOPS):
        if _SIGIGNORE and _current(number).handler is _DEFAULT:
            _holding.add(number)
            _set(number, _SIGIGNORE)


def held() -> list[int]:
    return [number for number in list(_holding) if _current(number).handler == _SIGIGNORE]


def _has_come(number: int) -> bool:
    """Python's table shows if the script itself has asked to ignore it; `signal()` sets a flag."""
    action = _current(number)
    ignored = action.handler == _IGNORED and not action.flags & _SA_RESTART
    return ignored and signal.getsignal(number) == signal.SIG_DFL


def arrived() -> list[int]:
    return list(filter(_has_come, list(_holding)))


def release() -> list[int]:
    """Stops holding, and returns the signals that had been held back."""
    came = arrived()
    for number in (*came, *held()):
        _set(number, _DEFAULT)
    _holding.clear()
    return came


def deliver() -> None:
    """Stops holding. If a signal came, it now ends the process."""
    for number in release():
        os.kill(os.getpid(), number)
