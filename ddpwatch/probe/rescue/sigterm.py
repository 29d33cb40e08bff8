"""Holds back the first SIGTERM of a script that has no handler, so that its rank can save first.

A Python handler would not run while the main thread is blocked, and the script would see it. So
the handler is a C function that does nothing, and is set to fire once. The kernel then puts the
default back but keeps the flags, which shows that the signal came.
"""

from __future__ import annotations

import ctypes
import os
import signal

_SA_RESTART, _SA_RESETHAND = 0x10000000, 0x80000000
_libc = ctypes.PyDLL(None)
_DO_NOTHING = ctypes.cast(_libc.getpid, ctypes.c_void_p).value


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


def _set(handler: int | None, flags: int) -> None:
    action = _SignalAction(handler=handler, flags=flags)
    _libc.sigaction(int(signal.SIGTERM), ctypes.byref(action), None)


def is_held() -> bool:
    return bool(_current().handler == _DO_NOTHING)


def hold() -> None:
    if _current().handler is None and not has_come():
        _set(_DO_NOTHING, _SA_RESTART | _SA_RESETHAND)


def release() -> None:
    if is_held() or has_come():
        _set(None, 0)


def has_come() -> bool:
    action = _current()
    return action.handler is None and bool(action.flags & _SA_RESETHAND)


def deliver() -> None:
    """Ends the process as the signal would have."""
    _set(None, 0)
    os.kill(os.getpid(), signal.SIGTERM)
