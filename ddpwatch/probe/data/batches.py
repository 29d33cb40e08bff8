"""Digests what a data-parallel model is given in its early steps, for the ranks to compare."""

from __future__ import annotations

import sys
import zlib
from time import monotonic
from typing import Any, Callable

from .. import torch_api
from ..progress import Progress
from ..recorder.reader import spans
from ..stacks import source
from . import digests

FIRST_STEP = 8  # before it, a script may warm up on made-up data
SAMPLES = 24
MIN_DIFFERENT = 4  # a benchmark trains on one batch again and again
REPORTED_S = 30.0


class BatchSampler:
    """The training thread writes it. It takes one forward pass from each of `SAMPLES` steps.

    Equal outputs show that no rank takes a part of its own inside the model, as under context
    parallelism. Dropout can hide that, so for such a model the inputs decide, unless the job has
    a second group.
    """

    def __init__(self, progress: Progress, may_read: Callable[[Any], bool]) -> None:
        self._progress = progress
        self._may_read = may_read
        self.due: float = FIRST_STEP  # the number of steps after which it wants a forward pass
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._result: tuple[float, dict[str, Any]] | None = None

    def sample(self, model: Any, group: Any, inputs: Any, output: Any) -> None:
        if not sys.modules["torch"].is_grad_enabled():
            return
        given = digests.of(inputs, self._may_read)
        steps = self._progress.eager_steps
        self.due = steps + 1
        if given:
            self._inputs.append(hash(tuple(given)))
            self._outputs.append(hash(tuple(digests.of(output, self._may_read) or ())))
        if len(self._inputs) == SAMPLES and len(set(self._inputs)) >= MIN_DIFFERENT:
            self._result = monotonic(), self._conclude(model, group)
        if len(self._inputs) == SAMPLES or (not given and steps > FIRST_STEP + 4 * SAMPLES):
            self.due = float("inf")

    def _conclude(self, model: Any, group: Any) -> dict[str, Any]:
        members = sys.modules["torch.distributed"].get_process_group_ranks(group)
        has_one_group = len(torch_api.groups()) == 1
        outputs = [] if has_one_group and _has_dropout(model) else self._outputs
        return {
            "members": spans(members),
            "digest": zlib.crc32(repr((torch_api.store_of(group), self._inputs, outputs)).encode()),
            "step": self._progress.eager_steps,
            "frame": source.script_line(),
        }

    def describe(self) -> dict[str, Any] | None:
        at, result = self._result or (0.0, None)
        return result if monotonic() - at < REPORTED_S else None


def _has_dropout(model: Any) -> bool:
    dropouts = (each for each in model.modules() if "Drop" in type(each).__name__)
    return any(each.training and vars(each).get("p", 1) for each in dropouts)
