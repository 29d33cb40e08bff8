"""The process's resource limits. Importing `resource` would hide a script's module of that name."""

from __future__ import annotations

import ctypes

_RLIMIT_FSIZE = 1
_RLIMIT_NPROC = 6
_RLIMIT_NOFILE = 7
_RLIMIT_AS = 9
_SPARE_DESCRIPTORS = 16
_libc = ctypes.PyDLL(None)


def _read(resource: int) -> ctypes.Array[ctypes.c_long]:
    """Returns the soft and the hard limit; -1 for none."""
    limits = (ctypes.c_long * 2)(-1, -1)
    _libc.getrlimit(resource, limits)
    return limits


def _soft(resource: int) -> int | None:
    soft: int = _read(resource)[0]
    return soft if soft >= 0 else None


def file_size() -> int | None:
    return _soft(_RLIMIT_FSIZE)


def processes() -> int | None:
    return _soft(_RLIMIT_NPROC)


def address_space() -> int | None:
    return _soft(_RLIMIT_AS)


def allow_more_files() -> None:
    """Raises the soft limit of open files a little, if the hard limit lets it."""
    limits = _read(_RLIMIT_NOFILE)
    limits[0] = min(limits[0] + _SPARE_DESCRIPTORS, limits[1])
    _libc.setrlimit(_RLIMIT_NOFILE, limits)
