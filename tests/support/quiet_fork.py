"""Forks a process that has threads, at a moment when none of them is inside a lock of a library.

A child inherits each lock as it is. A watchdog's thread takes torch's global locks as it connects
to a store, and a rank that was forked just then would hang in `init_process_group`.
"""

import ctypes
import importlib
import os
import sys
import threading
import time

_LIBC = ctypes.PyDLL(None)  # its calls keep the GIL, so no thread can leave Python meanwhile


def _sleeps(thread):
    stat = ctypes.create_string_buffer(256)
    descriptor = _LIBC.open(f"/proc/self/task/{thread}/stat".encode(), os.O_RDONLY)
    _LIBC.read(descriptor, stat, len(stat) - 1)
    _LIBC.close(descriptor)
    return stat.value.rpartition(b") ")[2].startswith(b"S")


def _is_quiet():
    others = set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}
    return all(map(_sleeps, others)) and not importlib._bootstrap._module_locks


def quiet_fork():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1)  # so that no thread takes the GIL between the check and the fork
    try:
        while not _is_quiet():
            time.sleep(0.001)
        return os.fork()
    finally:
        sys.setswitchinterval(interval)
