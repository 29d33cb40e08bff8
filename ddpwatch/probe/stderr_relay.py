"""Shows the watcher's reports through `sys.stderr`, which in a kernel is the cell's output."""

from __future__ import annotations

import codecs
import contextlib
import os
import signal
import sys
from _thread import get_ident, start_new_thread

from . import files


def start(descriptor: int) -> None:
    # ipykernel would send a threading.Thread's output to the cell that started it.
    start_new_thread(_relay, (descriptor,))


def _relay(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    files.testers.add(get_ident())
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with contextlib.suppress(OSError):
        while data := os.read(descriptor, 1 << 16):
            with contextlib.suppress(Exception):  # the stream is the script's, and may be closed
                sys.stderr.write(decoder.decode(data))
                sys.stderr.flush()
        os.close(descriptor)
    files.testers.discard(get_ident())
