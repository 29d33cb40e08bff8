"""Reads a function's variables from its frame, and changes nothing in that frame.

Before Python 3.13, `f_locals` leaves a copy in the frame, which keeps the script's tensors alive.
Emptying that copy is worse: under a profiler, Python writes it back, and unbinds the variables. So
on those versions the frame's own slots are read.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from types import CellType, FrameType
from typing import Any

from .. import files

_CO_OPTIMIZED = 1  # a function's frame, whose variables are not in a dict
_WORD = ctypes.sizeof(ctypes.c_void_p)
# In Python 3.11 and 3.12, a frame's second field points to a record with nine words before them.
_RECORD_OFFSET = object.__basicsize__ + _WORD
_FIRST_SLOT = 9
_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)


def _slot(frame: FrameType, index: int) -> Any:
    """Raises ValueError if it is unbound. The read is one native call, so it is atomic."""
    if sys.version_info >= (3, 11):
        record = ctypes.POINTER(ctypes.py_object).from_address(id(frame) + _RECORD_OFFSET)
        return record[_FIRST_SLOT + index]
    first = id(frame) + FrameType.__basicsize__ - _WORD
    return ctypes.py_object.from_address(first + index * _WORD).value


def of(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    if not _has_gil() and files.is_probes_thread():
        return {}  # without a GIL, reading another thread's variables can crash the process
    if sys.version_info >= (3, 13) or not code.co_flags & _CO_OPTIMIZED:
        return dict(frame.f_locals)
    cells = [n for n in code.co_cellvars if sys.version_info < (3, 11) or n not in code.co_varnames]
    shared = {*code.co_cellvars, *code.co_freevars}
    found = {}
    for index, name in enumerate((*code.co_varnames, *cells, *code.co_freevars)):
        with contextlib.suppress(ValueError):
            value = _slot(frame, index)
            found[name] = (
                value.cell_contents if name in shared and type(value) is CellType else value
            )
    return found


def drop_copy(frame: FrameType) -> None:
    """Empties the copy that tracing has left in a frame. Only its own thread may call this."""
    code = frame.f_code
    if sys.version_info < (3, 13) and code.co_flags & _CO_OPTIMIZED:
        copy = frame.f_locals
        if sys.getrefcount(copy) <= 3:  # otherwise the script holds it, from `locals()`
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                copy.pop(name, None)
