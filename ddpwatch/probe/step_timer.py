"""When the last optimizer step ended, and which training loop took it."""

from __future__ import annotations

import sys
import weakref
from time import monotonic
from typing import Any

from . import frames, interruptions

CHECK_EVERY_S = 2.0
MAX_STEPS_ELSEWHERE = 8  # one loop may step several optimizers in turn


class StepTimer:
    """`loop` goes up when steps come from another line, optimizer or number of parameters."""

    def __init__(self) -> None:
        self.stepped_at: float | None = None
        self.last_step_s = 0.0  # between the last two steps of one optimizer
        self.loop = self._steps_elsewhere = self._timed = 0
        self._check_at = self._timed_at = 0.0
        self._current: object = None

    def note(self, optimizer: Any) -> None:
        """Call it after each step, on the thread that took it."""
        self.stepped_at = now = monotonic()
        if id(optimizer) == self._timed:
            self.last_step_s = now - self._timed_at
            self._timed_at = now
        if now >= self._check_at:
            self._check_at = now + CHECK_EVERY_S
            try:
                self._check_loop(optimizer)
            except Exception as error:
                interruptions.pass_on(error)

    def _check_loop(self, optimizer: Any) -> None:
        lines = [frame.f_lineno for frame in frames.walk(sys._getframe(1))]
        # A dead reference equals no other, so a new optimizer at an old one's address is new.
        found = weakref.ref(optimizer), len(optimizer.param_groups), len(optimizer.state), lines
        if found == self._current:
            self._steps_elsewhere = 0
        elif self._current is None or self._steps_elsewhere >= MAX_STEPS_ELSEWHERE:
            self._current = found
            self._steps_elsewhere = 0
            self._timed = id(optimizer)
            self._timed_at = monotonic()
            self.loop += 1
        else:
            self._steps_elsewhere += 1
            self._check_at = 0.0
