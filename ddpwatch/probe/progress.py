"""Counts the script's steps and heartbeats."""

from __future__ import annotations

import weakref
from _thread import get_ident
from time import monotonic
from typing import Any, Callable

from . import torch_api
from .step_timer import StepTimer


class Progress:
    """The script's threads write everything here, except what `count_compiled_steps` writes."""

    def __init__(self) -> None:
        self.eager_steps = 0
        self.heartbeats = 0
        self.timer = StepTimer()
        self.stepping_threads: set[int] = set()
        self.devices: set[int] = set()  # the GPUs that hold the optimizers' parameters
        self.restored = False  # the optimizer had taken steps before this process's first
        self.last_optimizer: Callable[[], Any] = type(None)  # a weak reference
        self._counted_at = 0.0
        # Only the probe's thread writes these two.
        self._compiled_steps = 0
        self._compiled_at = 0.0

    @property
    def steps(self) -> int:
        return self.eager_steps + self._compiled_steps

    @property
    def total(self) -> int:
        return self.eager_steps + self._compiled_steps + self.heartbeats

    @property
    def counted_at(self) -> float | None:
        return max(self._counted_at, self._compiled_at) or None

    @property
    def has_compiled_steps(self) -> bool:
        return self._compiled_steps > 0

    def count_heartbeat(self) -> None:
        self.heartbeats += 1
        self._counted_at = monotonic()

    def count_step(self, optimizer: Any) -> None:
        self.eager_steps += 1
        self._counted_at = monotonic()
        self.last_optimizer = weakref.ref(optimizer)
        self.timer.note(optimizer)

    def note_thread(self) -> None:
        self.stepping_threads.add(get_ident())

    def note_optimizer(self, optimizer: Any) -> None:
        self.devices = self.devices | torch_api.optimizer_devices(optimizer)
        if self.steps == 1:
            self.restored = torch_api.steps_of(optimizer) > 1

    def count_compiled_steps(self, compiled: torch_api.CompiledSteps) -> None:
        """Counts one step for all that compiled code has taken since the last call."""
        if compiled.taken:
            compiled.taken = False
            self._compiled_steps += 1
            self._compiled_at = monotonic()
