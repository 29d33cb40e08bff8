"""Notices that weights change between two steps, as when local SGD averages them."""

from __future__ import annotations

import sys
from typing import Any

from . import reading

ELEMENTS = 16


class RewriteWatch:
    """Compares a few elements on their own device, so only `last_step` waits for a GPU.

    That costs some small operations in each step, so it runs only while replicas may differ.
    """

    def __init__(self) -> None:
        self._kept: Any = None  # the elements, as the last update left them
        self._step: Any = None  # the last step after which they changed, as a tensor
        self._known_step = 0

    def after_step(self, tensor: Any) -> None:
        with reading.unseen():
            self._kept = reading.part(tensor, 0, min(ELEMENTS, tensor.numel())).clone()

    def before_step(self, tensor: Any, step: int) -> None:
        kept = self._kept
        self._kept = None
        if kept is None or kept.device != tensor.device or kept.numel() > tensor.numel():
            return
        with reading.unseen():
            changed = (reading.part(tensor, 0, kept.numel()) != kept).any()
            same_device = self._step is not None and self._step.device == kept.device
            before = self._step if same_device else self._known_step
            self._step = sys.modules["torch"].where(changed, step, before)

    def last_step(self) -> int:
        if self._step is not None:
            self._known_step = int(self._step)
            self._step = None
        return self._known_step
