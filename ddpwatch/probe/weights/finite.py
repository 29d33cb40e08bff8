"""Tells a parameter that has turned NaN or infinite from one that always held such values."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING, Any, Sequence

if TYPE_CHECKING:
    from .tracker import Window

MAX_REMEMBERED = 20_000
# A script may notice it too, and go back to a checkpoint.
CONFIRM_STEPS, CONFIRM_S, NO_STEP_S = 10, 2.0, 60.0


class FiniteRecord:
    """One optimizer's. Minus infinity is never a fault: it is how masks are written, and an
    overflow turns it into NaN with the next step."""

    def __init__(self) -> None:
        self._sound: set[tuple[int, int, int]] = set()
        self.suspect: tuple[int, int, int] | None = None  # its index, start and length
        self.name = ""
        self.confirmed = False
        self._step, self._since = 0, 0.0

    def note_sound(self, index: int, start: int, length: int) -> None:
        if len(self._sound) < MAX_REMEMBERED or length == 1:
            self._sound.add((index, start, length))

    def note(self, window: Window, values: Sequence[float], total: float, step: int) -> None:
        place = window[:3]
        if total < math.inf or all(value < math.inf for value in values):  # false of NaN too
            self.note_sound(*place)
            if place == self.suspect and not self.confirmed:
                self.suspect, self.name = None, ""
        elif place == self.suspect:
            waited = step - self._step >= CONFIRM_STEPS and monotonic() - self._since >= CONFIRM_S
            self.confirmed = self.confirmed or waited
        elif self.suspect is None and (
            place in self._sound or (window.trained and all(map(math.isnan, values)))
        ):
            self.suspect, self._step, self._since = place, step, monotonic()

    def describe(self, ended: bool) -> dict[str, Any] | None:
        if not self.name:
            return None
        confirmed = self.confirmed or ended or monotonic() - self._since >= NO_STEP_S
        return {"parameter": self.name, "step": self._step, "confirmed": confirmed}
