"""Counts the steps in a row that a loss scaler has skipped."""

from __future__ import annotations

import gc
import math
import sys
from typing import TYPE_CHECKING, Any

from . import memory
from .cuda import DeviceReader

if TYPE_CHECKING:
    from .checks import WeightChecks

MIN_SKIPS = 25
HOPELESS_SCALE = 0.001  # gradients that overflow even at this scale overflow at any


class SkipCounter:
    """One scaler's, on the training thread. It works the scale out, which may be on a GPU."""

    def __init__(self, checks: WeightChecks, scaler: Any) -> None:
        self._checks, self._steps = checks, -1
        self._log_scale = math.log(max(float(scaler._init_scale), sys.float_info.min))
        self._skips = self._successes = 0
        self._device, self._copying = DeviceReader(), False
        self.ruinous = 0  # the skips in a row, once they were too many

    def before_update(self, scaler: Any) -> None:
        states = scaler._per_optimizer_states
        flags = [f for state in states.values() for f in state["found_inf_per_device"].values()]
        skipped = self._was_skipped(flags) if flags else None
        if skipped:
            self._skips, self._successes = self._skips + 1, 0
            self._log_scale += math.log(scaler._backoff_factor)
            hopeless = self._skips >= MIN_SKIPS and self._log_scale < math.log(HOPELESS_SCALE)
            if hopeless and not self.ruinous:
                counted = flags[0].is_cpu or self._copying or _are_torch_optimizers(set(states))
                self.ruinous, self._skips = self._skips * counted, 0
        elif skipped is not None:
            self._skips, self._successes = 0, self._successes + 1
            if self._successes % scaler._growth_interval == 0:
                self._log_scale += math.log(scaler._growth_factor)

    def _was_skipped(self, flags: list[Any]) -> bool | None:
        """None if it is not known. With copies from a GPU, the answer is of an earlier step."""
        if flags[0].is_cpu:
            return any(flag.item() for flag in flags if flag.is_cpu)
        if not self._checks.may_use_cuda():
            # A fused optimizer is called even for a step that it skips, so that goes unseen.
            before, self._steps = self._steps, self._checks.steps()
            return None if self._steps < 0 else before == self._steps
        data = self._device.result() if self._copying else []
        if data is not None:
            self._device.begin([(flag, 0, 1) for flag in flags])
            self._copying = True
        return any(memory.values(each, "torch.float32")[0] for each in data) if data else None


def _are_torch_optimizers(ids: set[int]) -> bool:
    """The steps of any other kind are not counted, and so would all seem to be skipped."""
    kind = sys.modules["torch"].optim.Optimizer
    return all(issubclass(type(found), kind) for found in gc.get_objects() if id(found) in ids)
