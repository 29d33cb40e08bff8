"""The files through which a probe and the watchdog talk."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
from typing import Any

REQUEST = "request.json"
STACK_SIGNAL = signal.SIGRTMIN + 7


class Mailbox:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        with open("/proc/self/stat", "rb") as stat:
            self.started = int(stat.read().rpartition(b")")[2].split()[19])
        self.namespace = os.stat("/proc/self/ns/pid").st_ino
        self.name = f"{os.getpid()}-{self.started}"
        self._request: dict[str, Any] = {}
        self._version: tuple[int, int] | None = None

    def _open(self, suffix: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        return os.open(os.path.join(self._folder, self.name + suffix), flags, 0o660)

    def request(self) -> dict[str, Any]:
        path = os.path.join(self._folder, REQUEST)
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            if (status.st_ino, status.st_mtime_ns) != self._version:
                with open(path, "rb") as file:
                    self._request = dict(json.loads(file.read(1 << 20)))
                self._version = status.st_ino, status.st_mtime_ns
        return self._request

    def send(self, beat: dict[str, Any]) -> None:
        with open(self._open(".tmp"), "wb") as file:
            file.write(json.dumps(beat, separators=(",", ":")).encode())
        path = os.path.join(self._folder, self.name)
        os.replace(path + ".tmp", path + ".beat")

    def open_last_words(self, fatal_signals: bool) -> int:
        """Have faulthandler write stacks to a file, which needs neither the GIL nor ptrace."""
        descriptor = self._open(".stack")
        if fatal_signals:
            faulthandler.enable(descriptor, all_threads=True)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)
        return descriptor

    def disown(self, descriptor: int) -> None:
        """Silence a parent's file, unless the script has closed it and used the number again."""
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".stack"):
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor, inheritable=False)
