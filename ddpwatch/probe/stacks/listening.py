"""Which of this process's descriptors are a server's.

Asked of libc, since a socket object made from a descriptor may switch it to non-blocking.
"""

from __future__ import annotations

import ctypes
import os

_SOL_SOCKET = 1
_SO_ACCEPTCONN = 30
_INTERNET = (2, 10)  # AF_INET, AF_INET6
MAX_DESCRIPTORS = 1024
_libc = ctypes.PyDLL(None)


def listens(descriptor: int) -> bool:
    value = ctypes.c_int()
    size = ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
    _libc.getsockopt(descriptor, _SOL_SOCKET, _SO_ACCEPTCONN, *map(ctypes.byref, (value, size)))
    return bool(value.value)


def _own_name(descriptor: int) -> bytes:
    """Returns a socket's port, or its path."""
    address = ctypes.create_string_buffer(128)
    size = ctypes.c_uint(128)
    if _libc.getsockname(descriptor, address, ctypes.byref(size)):
        return b""
    on_internet = ctypes.c_ushort.from_buffer(address).value in _INTERNET
    return address.raw[2 : 4 if on_internet else size.value]


def was_accepted(descriptor: int) -> bool:
    """Says whether it is a connection from a client to a socket on which this process listens."""
    name = _own_name(descriptor)
    others = map(int, os.listdir("/proc/self/fd")[:MAX_DESCRIPTORS]) if name else ()
    return any(listens(other) and _own_name(other) == name for other in others)
