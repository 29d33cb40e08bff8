"""Counts the steps in a row that a loss scaler has skipped."""

from __future__ import annotations

from time import monotonic
from typing import Any, Callable

MIN_SKIPS = 25
HOPELESS_SCALE = 0.001  # gradients that overflow even at this scale overflow at any
CHECKS_PER_DOUBLING = 8  # of the number of updates, so that a brief job is checked too


class SkipCounter:
    """Counts the steps that one scaler skips, on the training thread.

    It reads the scaler's own flags, which also show the skips inside a fused optimizer. A read
    waits for the GPU, so reads are rare until one sees a skip.
    """

    def __init__(self) -> None:
        self._updates = self._due = self._skips = 0
        self._due_at = 0.0
        self.ruinous = 0  # the skips in a row, once they were too many

    def before_update(
        self, scaler: Any, interval_s: float, may_read: Callable[[Any], bool]
    ) -> None:
        self._updates += 1
        is_due = self._skips or self._updates >= self._due or monotonic() >= self._due_at
        if self.ruinous or not is_due:
            return
        self._due = self._updates + self._updates // CHECKS_PER_DOUBLING
        self._due_at = monotonic() + interval_s
        states = scaler._per_optimizer_states.values()
        flags = [flag for state in states for flag in state["found_inf_per_device"].values()]
        skipped = all(map(may_read, flags)) and any(flag.item() for flag in flags)
        self._skips = self._skips + 1 if skipped else 0
        if self._skips >= MIN_SKIPS and scaler.get_scale() < HOPELESS_SCALE:
            self.ruinous = self._skips
