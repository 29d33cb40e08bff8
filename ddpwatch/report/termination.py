"""Leaves the latest verdict where `kubectl describe pod` shows it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ddpwatch import text

VARIABLE, DEFAULT = "DDPWATCH_TERMINATION_LOG", "/dev/termination-log"
MAX_BYTES = 2000  # Kubernetes shares 12 kB among a pod's containers
WRITE_S = 1.0
_VERDICTS = ("hang_detected", "rank_crashed", "job_overheated")


def _message(event: Mapping[str, Any]) -> str:
    rows = {
        "ddpwatch": event["message"],
        "at": event.get("file") and f"{event['file']}:{event.get('line')}",
        "evidence": event.get("incident"),
        "action": f"{event.get('action')} (attempt {event['attempt']}, {event['timestamp']})",
        "likely": event.get("advice"),
    }
    lines = [
        text.printable(text.shorten(f"{label}: {value}", 600))
        for label, value in rows.items()
        if value
    ]
    return "\n".join(lines).encode()[: MAX_BYTES - 1].decode(errors="ignore") + "\n"


class TerminationLog:
    """A listener. Kubernetes reads a container's file only when it ends, so both get the text."""

    def __init__(self, environ: Mapping[str, str], trainer_pids: Callable[[], Iterable[int]]):
        self._chosen = environ.get(VARIABLE, "").strip()
        self.path = os.path.abspath(self._chosen or DEFAULT)
        self.message = ""
        self._trainer_pids = trainer_pids
        self._writer: threading.Thread | None = None

    def __call__(self, event: Mapping[str, Any]) -> None:
        if event["event"] in (*_VERDICTS, "verdict_withdrawn"):
            self.message = _message(event) if event["event"] in _VERDICTS else ""
            theirs = [f"/proc/{pid}/root{self.path}" for pid in self._trainer_pids()]
            self._writer = threading.Thread(target=self._write, args=(theirs,), daemon=True)
            self._writer.start()

    def _write(self, theirs: list[str]) -> None:
        for path in (self.path, *theirs):
            # Outside Kubernetes the default does not exist, and is not ours to make.
            create = os.O_CREAT if self._chosen and path == self.path else 0
            flags = os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK | os.O_NOFOLLOW | create
            with contextlib.suppress(OSError), open(os.open(path, flags, 0o644), "wb") as file:
                file.write(self.message.encode())

    def flush(self) -> None:
        if self._writer:
            self._writer.join(WRITE_S)
