"""The process's resource limits. Importing `resource` would hide a script's module of that name."""

from __future__ import annotations

import ctypes

_RLIMIT_FSIZE, _RLIMIT_NOFILE = 1, 7
_SPARE_DESCRIPTORS = 16
_libc = ctypes.PyDLL(None)


def _read(resource: int) -> ctypes.Array[ctypes.c_long]:
    """The soft and the hard limit; -1 for none."""
    limits = (ctypes.c_long * 2)(-1, -1)
    _libc.getrlimit(resource, limits)
    return limits


def file_size() -> int | None:
    soft: int = _read(_RLIMIT_FSIZE)[0]
    return soft if soft >= 0 else None


def allow_more_files() -> None:
    """Raises the soft limit of open files a little, if the hard limit lets it."""
    limits = _read(_RLIMIT_NOFILE)
    limits[0] = min(limits[0] + _SPARE_DESCRIPTORS, limits[1])
    _libc.setrlimit(_RLIMIT_NOFILE, limits)
