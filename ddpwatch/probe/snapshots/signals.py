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
_DEFAULT = None
_IGNORED = 1
_SA_RESTART = 0x10000000
_libc = ctypes.PyDLL(None)
_SIGIGNORE = ctypes.cast(getattr(_libc, "sigignore", 0), ctypes.c_void_p).value


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


# For each signal that is held: the action to put back, and the handler that Python knew of then.
_holding: dict[int, tuple[_SignalAction, object]] = {}


def _current(number: int) -> _SignalAction:
    action = _SignalAction()
    _libc.sigaction(number, None, ctypes.byref(action))
    return action


def _hold(number: int) -> None:
    _holding[number] = _current(number), signal.getsignal(number)
    _libc.sigaction(number, ctypes.byref(_SignalAction(_SIGIGNORE, flags=_SA_RESTART)), None)


def hold() -> None:
    """Holds the signals that have no handler. A script that sets one later has the last word."""
    for number in map(int, STOPS):
        if _SIGIGNORE and _current(number).handler is _DEFAULT:
            _hold(number)


def hold_handled() -> None:
    """Holds SIGTERM back from the handler that it has now."""
    if _SIGIGNORE and _current(signal.SIGTERM).handler not in (_SIGIGNORE, _IGNORED):
        _hold(int(signal.SIGTERM))


def held() -> list[int]:
    return [number for number in list(_holding) if _current(number).handler == _SIGIGNORE]


def _has_come(number: int) -> bool:
    """Python's table shows if the script itself has asked to ignore it; `signal()` sets a flag."""
    action = _current(number)
    ignored = action.handler == _IGNORED and not action.flags & _SA_RESTART
    return ignored and signal.getsignal(number) is _holding.get(number, (None, None))[1]


def arrived() -> list[int]:
    return list(filter(_has_come, list(_holding)))


def release() -> list[int]:
    """Stops holding, and returns the signals that had been held back."""
    came = arrived()
    before = dict(_holding)
    numbers = {*came, *held()}
    _holding.clear()
    for number in numbers & before.keys():
        _libc.sigaction(number, ctypes.byref(before[number][0]), None)
    return came


def deliver() -> None:
    """Stops holding. If a signal came, it now has its usual effect."""
    for number in release():
        os.kill(os.getpid(), number)
