"""The few things that the probe needs from C."""

from __future__ import annotations

import contextlib
import ctypes
import signal
from _thread import allocate_lock
from typing import Iterator

THREAD_NAME = "ddpwatch-probe"
_PR_SET_NAME = 15
_PR_SET_PTRACER = 0x59616D61
_libc = ctypes.PyDLL(None)  # PyDLL keeps the GIL, so no call is in flight when Python finalises


def allow_tracer(pid: int) -> None:
    """Lets `pid` and its children read this process. It does nothing without Yama."""
    _libc.prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))


def name_thread() -> None:
    """By this name the watchdog knows that a process has a probe that can answer."""
    _libc.prctl(_PR_SET_NAME, THREAD_NAME.encode(), *map(ctypes.c_ulong, (0, 0, 0)))


@contextlib.contextmanager
def signals_kept() -> Iterator[None]:
    """Keeps signals from the threads that native code starts, and undoes its change to SIGPIPE."""
    action = ctypes.create_string_buffer(256)
    _libc.sigaction(signal.SIGPIPE, None, action)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _libc.sigaction(signal.SIGPIPE, action, None)


_callbacks: list[object] = []  # keeps each ctypes callback alive while it is queued or running


def hold_main_thread() -> None:
    """Blocks the main thread for ever at its next bytecode, with the GIL released."""
    lock = allocate_lock()
    lock.acquire()
    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: lock.acquire())
    _callbacks.append(callback)
    ctypes.pythonapi.Py_AddPendingCall(callback, None)


class BytecodeDetector:
    """Tells whether the main thread has run any Python since it was last asked.

    Sampled stacks can't: an evaluation loop that spends 99% of its time in one `.item()` looks
    frozen. So queue a C function for the interpreter to call at its next bytecode. That sends no
    signal, runs no Python, and is invisible to tracers and to dynamo.
    """

    def __init__(self) -> None:
        _libc.calloc.restype = ctypes.c_void_p
        # Never freed, since a queued call may outlive this object.
        self._semaphore = ctypes.c_void_p(_libc.calloc(ctypes.c_size_t(1), ctypes.c_size_t(128)))
        _libc.sem_init(self._semaphore, 0, 0)
        self._armed = False

    def ran(self) -> bool:
        ran = self._armed and _libc.sem_trywait(self._semaphore) == 0
        if ran or not self._armed:
            self._armed = ctypes.pythonapi.Py_AddPendingCall(_libc.sem_post, self._semaphore) == 0
        return bool(ran)
