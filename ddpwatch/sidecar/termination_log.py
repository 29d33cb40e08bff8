"""Leaves the latest verdict where `kubectl describe pod` shows it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait

from ddpwatch import background, masking, text
from ddpwatch.model import Event, EventName, VerdictEvent

VARIABLE = "DDPWATCH_TERMINATION_LOG"
DEFAULT = "/dev/termination-log"
MAX_BYTES = 2000  # Kubernetes shares 12 kB among a pod's containers
WRITE_TIMEOUT_S = 1.0


def _message(event: VerdictEvent, timestamp: str) -> str:
    incident = event.incident
    where = next(iter(event.incident.verdict.where), None)
    rows = {
        "ddpwatch": masking.conceal(event.message),
        "at": where and f"{where.file}:{where.line}",
        "evidence": event.folder,
        "action": f"{incident.action} (attempt {incident.attempt}, {timestamp})",
        "likely": masking.conceal(incident.verdict.advice),
    }
    lines = [
        text.printable(text.shorten(f"{label}: {value}", 600))
        for label, value in rows.items()
        if value
    ]
    return "\n".join(lines).encode()[: MAX_BYTES - 1].decode(errors="ignore") + "\n"


class TerminationLog:
    """Listens to events, and writes the termination message in the background.

    Kubernetes reads a container's file only when that container ends, so the sidecar's and the
    trainer's both get the text.
    """

    def __init__(self, environ: Mapping[str, str], trainer_pids: Callable[[], Iterable[int]]):
        self._chosen = environ.get(VARIABLE, "").strip()
        self.path = os.path.abspath(self._chosen or DEFAULT)
        self.message = ""
        self._trainer_pids = trainer_pids
        self._writing: Future[None] | None = None

    def __call__(self, event: Event, timestamp: str) -> None:
        if isinstance(event, VerdictEvent) and event.name is not EventName.STALL_DETECTED:
            self.message = _message(event, timestamp)
        elif event.name is EventName.VERDICT_WITHDRAWN:
            self.message = ""
        else:
            return
        trainer_paths = [f"/proc/{pid}/root{self.path}" for pid in self._trainer_pids()]
        self._writing = background.start(lambda: self._write(trainer_paths))

    def _write(self, trainer_paths: list[str]) -> None:
        for path in (self.path, *trainer_paths):
            # Outside Kubernetes the default does not exist, and is not ours to make.
            create = os.O_CREAT if self._chosen and path == self.path else 0
            flags = os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK | os.O_NOFOLLOW | create
            with contextlib.suppress(OSError), open(os.open(path, flags, 0o644), "wb") as file:
                file.write(self.message.encode())

    def flush(self) -> None:
        if self._writing:
            wait([self._writing], WRITE_TIMEOUT_S)
