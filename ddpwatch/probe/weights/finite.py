"""Tells a parameter that has turned NaN or infinite from one that always held such values."""

from __future__ import annotations

import math
from time import monotonic
from typing import Any, Sequence

from .reading import Window

MAX_REMEMBERED = 20_000
# A script may notice it too, and go back to a checkpoint.
CONFIRM_STEPS = 10
CONFIRM_S = 2.0
NO_STEP_S = 60.0
FINITE, INFINITE, NAN = range(3)


class FiniteRecord:
    """One optimizer's. A window is at fault if it holds worse than it did when first seen."""

    def __init__(self) -> None:
        self._at_first: dict[tuple[int, int, int], int] = {}
        self.suspect: tuple[int, int, int] | None = None  # its index, start and length
        self.name = ""
        self.confirmed = False
        self._step = 0
        self._since = 0.0

    def note(self, window: Window, values: Sequence[float], step: int) -> None:
        place = window[:3]
        worst = FINITE if math.isfinite(sum(values)) else _worst(values)
        # A trained parameter that is NaN throughout is no placeholder, but a spoilt checkpoint.
        spoilt = worst == NAN and window.trained and all(map(math.isnan, values))
        usual = self._at_first.get(place, FINITE if spoilt else worst)
        if len(self._at_first) < MAX_REMEMBERED or worst > usual:
            self._at_first[place] = usual
        if worst <= usual:
            if place == self.suspect and not self.confirmed:
                self.suspect = None
                self.name = ""
        elif place == self.suspect:
            waited = step - self._step >= CONFIRM_STEPS and monotonic() - self._since >= CONFIRM_S
            self.confirmed = self.confirmed or waited
        elif self.suspect is None:
            self.suspect = place
            self._step = step
            self._since = monotonic()

    def describe(self, ended: bool) -> dict[str, Any] | None:
        if not self.name:
            return None
        confirmed = self.confirmed or ended or monotonic() - self._since >= NO_STEP_S
        return {"parameter": self.name, "step": self._step, "confirmed": confirmed}


def _worst(values: Sequence[float]) -> int:
    if any(map(math.isnan, values)):
        return NAN
    return INFINITE if math.inf in values else FINITE  # scripts set masks to minus infinity
