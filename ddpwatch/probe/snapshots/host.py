"""What a session needs of the probe, and what it tells the watchdog through it."""

from __future__ import annotations

import collections
import contextlib
import os
from typing import Any, Callable, Iterator, NamedTuple

from .. import frames
from ..hooks.checkpoints import CheckpointLog
from ..process import ProbedProcess
from . import signals
from .state.models import torch
from .storage.finder import Places


class ProbeCalls(NamedTuple):
    pause: Callable[[int], None]
    report_now: Callable[[], None]
    heartbeat: Callable[[], None]


class Host:
    """One for each process. The probe's thread sets `asked` and `keep`, from the request."""

    def __init__(
        self, probed: ProbedProcess, checkpoints: CheckpointLog, calls: ProbeCalls
    ) -> None:
        self._probed = probed
        self._checkpoints = checkpoints
        folder = probed.folder
        self.settings = settings = probed.mailbox.request().get("rescue", {})
        # The launcher empties the reports' folder for each attempt, but a sidecar does not.
        is_shared = probed.mailbox.has_sidecar
        parent = os.path.dirname(folder)
        self.places = Places(
            os.path.join(folder, "snapshots") if is_shared else os.path.join(parent, "snapshots"),
            settings.get("dir") or f"{folder}/rescue",
            settings.get("given", {}),
            settings.get("run", ""),
            "-".join(os.environ.get(name, "0") for name in _ATTEMPT),
            bool(settings.get("keeps_variables")),
        )
        self.process = probed.mailbox.full_name
        self.every_s: float = settings.get("every_s") or float("inf")
        # The watchdog counts its requests for a snapshot now, and for the next to go to disk.
        self.asked = self.answered = settings.get("ask", 0)
        self.keep: int = settings.get("keep", 0)
        self.kept = 0
        self.outcomes: collections.deque[dict[str, Any]] = collections.deque(maxlen=8)
        self.has_failed = False
        self.devices: set[Any] = set()
        self._holder: object = None
        self.pause, self.report_now, self.heartbeat = calls
        self.unsound = probed.unsound

    def note(self, kind: str, path: str, step: int | None, reason: str = "") -> None:
        outcome = {"kind": kind, "step": step, "path": frames.text(path, 1000)}
        outcome["reason"] = frames.text(reason, 1500)
        last = self.outcomes[-1] if self.outcomes else {"number": 0}
        if {**outcome, "number": last["number"]} != last:
            self.has_failed = self.has_failed or kind == "failed"
            self.outcomes.append({**outcome, "number": last["number"] + 1})
            self.report_now()

    def _current(self) -> dict[str, Any]:
        return dict(self._probed.mailbox.request().get("rescue", {}))

    def awaits_signal(self) -> bool:
        """Says whether the watchdog wants a snapshot before it passes a signal on."""
        return bool(self._current().get("signalling"))

    def is_warned(self) -> bool:
        """Says whether the script has been sent a signal, and so may have ended early."""
        return bool(self._current().get("warned"))

    @contextlib.contextmanager
    def unnoticed(self) -> Iterator[None]:
        """What a trainer writes for us must not pass for the script's own checkpoint."""
        self._checkpoints.is_ours = True
        try:
            yield
        finally:
            self._checkpoints.is_ours = False

    def progress(self) -> int:
        return self._probed.progress.total

    def saved_paths(self) -> list[str]:
        return [save["path"] for save in list(self._checkpoints.saves)]

    @property
    def captures_graph(self) -> bool:
        return self._probed.graphs.capturing

    @property
    def has_compiled_steps(self) -> bool:
        return self._probed.progress.has_compiled_steps

    @property
    def has_unseen_updates(self) -> bool:
        """Says whether the optimizer's step may be compiled or captured, so that no hook runs."""
        return self._probed.progress.has_compiled_steps or self._probed.graphs.has_replayed

    def await_device(self) -> None:
        for device in self.devices:
            getattr(torch(), device.type).synchronize(device)

    def hold_signals(self, schedule: object) -> None:
        self._holder = schedule
        signals.hold()

    def release_signals(self, schedule: object) -> None:
        if self._holder is schedule:
            self._holder = None
            signals.deliver()


_ATTEMPT = ("DDPWATCH_ATTEMPT", "TORCHELASTIC_RESTART_COUNT")
