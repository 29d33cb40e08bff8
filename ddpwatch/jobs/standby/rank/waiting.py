"""A standby's life: import, wait to be promoted, and become the rank that the launcher describes.

The launcher sends two lines of JSON, one to prepare and one to promote. Each is answered with null,
or with the reason why this process can't be the rank, after which it exits.
"""

import ctypes
import importlib
import json
import os
import signal
import socket
from typing import Any

from . import MARK, VARIABLE, import_recorder, priority
from .importer import PreloadedImporter
from .preload import Preload

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


class _Refusal(Exception):
    pass


def _die_with_parent(number: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (number, 0, 0, 0)))


def _receive(channel: socket.socket) -> tuple[Any, list[int]]:
    line, files, _, _ = socket.recv_fds(channel, 1, 2)
    while not line.endswith(b"\n"):
        if not (more := channel.recv(1 << 16)):
            os._exit(0)  # the launcher has gone
        line += more
    return json.loads(line), files


def _check(preload: Preload, contexts: dict[str, import_recorder.ImportContext]) -> None:
    for name, context in contexts.items():
        if reason := preload.obstacle(name, context):
            raise _Refusal(reason)


class _EnvironBlock:
    """The bytes that our variable occupies in /proc/PID/environ, which setenv does not touch.

    The reaper, `ddpwatch dump` and users' tools look there, also in the rank's forked children.
    """

    def __init__(self) -> None:
        _libc.getenv.restype = ctypes.c_void_p
        self._address = _libc.getenv(VARIABLE.encode()) - len(f"{VARIABLE}=")
        self._size = len(f"{VARIABLE}={os.environ[VARIABLE]}")
        self._initial = dict(os.environ)

    def overwrite(self, environment: dict[str, str]) -> None:
        block = b""
        for name, value in environment.items():
            entry = os.fsencode(f"{name}={value}\0")
            if self._initial.get(name) != value and len(block + entry) <= self._size:
                block += entry
        ctypes.memmove(self._address, block.ljust(self._size, b"\0"), self._size)


def wait(folder: str) -> None:
    _die_with_parent(signal.SIGKILL)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process
    with socket.socket(fileno=int(os.environ[VARIABLE].removeprefix(MARK))) as channel:
        channel.set_inheritable(False)
        try:
            _stand_by(folder, channel)
        except BaseException as error:
            reason = str(error) if isinstance(error, _Refusal) else f"a standby failed: {error!r}"
            try:
                channel.sendall(json.dumps(reason[:1000]).encode())
            finally:
                os._exit(1)


def _stand_by(folder: str, channel: socket.socket) -> None:
    environ_block = _EnvironBlock()
    mark = {VARIABLE: os.environ[VARIABLE]}
    with priority.lowered():
        last, _ = _receive(channel)
        import_recorder.apply(import_recorder.changes(os.environ, {**last["environment"], **mark}))
        import_recorder.remove_from_pythonpath(folder)
        preload = Preload([name for name in import_recorder.STAGES if name in last["contexts"]])
        _check(preload, last["contexts"])
        channel.sendall(b"null")
        promotion, files = _receive(channel)
    importlib.invalidate_caches()
    if reason := preload.stale():
        raise _Refusal(reason)
    _check(preload, promotion["contexts"])
    renewed = import_recorder.changes(last["environment"], promotion["environment"])
    for name, stage in preload.stages.items():
        if names := import_recorder.read_on_import(name, renewed, stage.read):
            raise _Refusal(f"this attempt has another {names}, which {name} reads on import")
    for number, file in zip(promotion["redirected"], files, strict=True):
        os.dup2(file, number)
        os.close(file)
    for number, ignored in promotion["signals"]:
        if signal.getsignal(number) in (signal.SIG_IGN, signal.SIG_DFL):
            signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
    import_recorder.apply(import_recorder.changes(os.environ, promotion["environment"]))
    environ_block.overwrite(promotion["environment"])
    PreloadedImporter(folder, preload).install()
    _die_with_parent(0)  # from here on, the guardian kills it if ddpwatch dies
    channel.sendall(b"null")
