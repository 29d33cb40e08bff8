"""Holds SIGTERM back in a script that has no handler for it, so that its rank can save first.

A Python handler would not run while the main thread is blocked, and the script would see it. So
the handler is libc's `sigignore`. That absorbs any repeats, as from both a scheduler and the
launcher, and the changed disposition shows that the signal came.
"""

from __future__ import annotations

import ctypes
import os
import signal

_DEFAULT, _IGNORED = None, 1
_SA_RESTART = 0x10000000
_libc = ctypes.PyDLL(None)
_SIGIGNORE = ctypes.cast(getattr(_libc, "sigignore", 0), ctypes.c_void_p).value
_holding = False


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    )


def _current() -> _SignalAction:
    action = _SignalAction()
    _libc.sigaction(int(signal.SIGTERM), None, ctypes.byref(action))
    return action


def _set(handler: int | None) -> None:
    action = _SignalAction(handler=handler, flags=_SA_RESTART)
    _libc.sigaction(int(signal.SIGTERM), ctypes.byref(action), None)


def is_held() -> bool:
    return _holding and _current().handler == _SIGIGNORE


def hold() -> None:
    """Once only: a script that sets a handler later has the last word."""
    global _holding
    if not _holding and _SIGIGNORE and _current().handler is _DEFAULT:
        _holding = True
        _set(_SIGIGNORE)


def has_come() -> bool:
    """Python's table shows if the script itself has asked to ignore it; `signal()` sets a flag."""
    if not _holding or (action := _current()).handler != _IGNORED:
        return False
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not action.flags & _SA_RESTART


def release() -> bool:
    """Returns whether a signal had been held back."""
    global _holding
    came = has_come()
    if came or is_held():
        _set(_DEFAULT)
    _holding = False
    return came


def deliver() -> None:
    """Stops holding, and if the signal came, ends the process as that would have."""
    if release():
        os.kill(os.getpid(), signal.SIGTERM)
