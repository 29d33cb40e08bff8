"""Notices that an optimizer takes steps and changes no weight, and finds out why."""

from __future__ import annotations

import math
import sys
from time import monotonic
from typing import Any, Sequence

from ..stacks import source
from . import reading
from .reading import Window

MIN_STEPS = 50
MIN_S = 4.0
# A schedule may hold the rate at zero for a while before its warm-up.
MIN_STEPS_BEFORE_WARM_UP = 1000
FEW_WINDOWS = 4


class Stillness:
    """One optimizer's. Each check reads again some of the elements that the last one read.

    Weights that have once changed may have converged, so then only a cause that is seen counts.
    """

    def __init__(self) -> None:
        self.windows: list[Window] = []  # to be read again
        self._values: list[list[float]] = []
        self._has_changed = False
        self._first_rate: float | None = None
        self._since: tuple[str, int, float] | None = None  # the cause, and its step and time
        self.found: dict[str, Any] | None = None

    def compare(self, again: Sequence[list[float]], optimizer: Any, step: int) -> None:
        """Call it before a step, with the present values of `windows`."""
        if not self._values:
            self._first_rate = _rate(optimizer)
            return
        is_still = list(again) == self._values
        self._has_changed = self._has_changed or not is_still
        cause = self._cause(optimizer) if is_still else None
        if cause is None:
            self._since = self.found = None
            return
        if self._since is None or self._since[0] != cause:
            self._since = cause, step, monotonic()
        _, first, at = self._since
        is_scheduled = any(group.get("initial_lr") for group in optimizer.param_groups)
        may_warm_up = cause == "zero_rate" and is_scheduled and not self._has_changed
        steps = MIN_STEPS_BEFORE_WARM_UP if may_warm_up else MIN_STEPS
        if step - first >= steps and monotonic() - at >= MIN_S and self.found is None:
            scheduled = is_scheduled and cause == "zero_rate"
            self.found = {"cause": "schedule" if scheduled else cause, "step": first}
            self.found["frame"] = source.script_line()

    def keep(self, windows: Sequence[Window], values: Sequence[list[float]]) -> None:
        """While the weights change, a few windows are enough to see that they do."""
        pairs = sorted(zip(windows, values), key=lambda pair: not pair[0].trained)
        kept = pairs if self._since else pairs[:FEW_WINDOWS]
        self.windows = [window for window, _ in kept]
        self._values = [each for _, each in kept]

    def _cause(self, optimizer: Any) -> str | None:
        rate = _rate(optimizer)
        if rate == 0:
            return "zero_rate"
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        gradients = [p.grad for p in parameters if p.is_leaf and p.grad is not None]
        if not gradients:
            return "no_gradients" if any(p.requires_grad for p in parameters) else None
        if self._has_changed or rate != self._first_rate:
            return None
        return _cause_in_gradients([reading.local(each) for each in gradients], self.windows)


def _rate(optimizer: Any) -> float | None:
    """Returns the highest of the groups' learning rates, if all are plain numbers."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return max(rates) if all(isinstance(rate, (int, float)) for rate in rates) else None


def _cause_in_gradients(gradients: list[Any], windows: Sequence[Window]) -> str | None:
    """Looks at every gradient, which is costly. It is asked only if no weight has ever changed."""
    if not all(map(reading.is_dense, gradients)):
        return None
    with reading.unseen():
        norms = sys.modules["torch"]._foreach_norm(gradients)
        total = sum(float(norm) for norm in norms)
    if total == 0:
        return "zero_gradients"
    is_half = all(window.dtype.endswith("16") for window in windows)
    return "rounded_away" if is_half and math.isfinite(total) else None
