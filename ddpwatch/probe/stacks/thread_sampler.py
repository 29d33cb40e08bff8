"""Samples of the training thread: whether it moves, and what it waits for."""

from __future__ import annotations

from time import monotonic
from types import FrameType

from .. import frames
from ..system import libc

_WAITS_IN = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/", "torch/futures/")
_LOADER = "utils/data/dataloader.py"


def _in_torch(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return "torch/" in file and any(part in file for part in _WAITS_IN)


class TrainingThreadSampler:
    """Takes two to four samples a second, under the probe's lock. It keeps no frame alive."""

    def __init__(self) -> None:
        self._bytecode = libc.BytecodeDetector()
        self._fingerprint = 0
        self.moved_at = monotonic()
        self.samples = self.wait_samples = self.loader_samples = 0

    def sample(self, now: float, current: dict[int, FrameType], training: int, exact: bool) -> None:
        """With `exact`, any bytecode that the main thread ran counts as movement."""
        known = frames.python_threads()
        # On CUDA, backward runs in threads of autograd's own; DataParallel has workers too.
        helpers = [
            f for i, f in current.items() if i not in known or known[i].name.endswith("(_worker)")
        ]
        fingerprint = hash(tuple(map(frames.fingerprint, [current.get(training), *helpers])))
        if (exact and self._bytecode.ran()) or fingerprint != self._fingerprint:
            self._fingerprint = fingerprint
            self.moved_at = now

    def may_wait(self, frame: FrameType | None, cuda: bool) -> bool:
        """If not, `count_waits` has no need to know what is pending."""
        return cuda or (frame is not None and _in_torch(frame))

    def count_waits(self, frame: FrameType | None, pending: set[str], cuda: bool) -> None:
        """`pending` holds the backends that have an unfinished operation."""
        self.samples += 1
        # A GPU waits while the CPU runs ahead. On gloo the counters of an idle group can differ,
        # so the stack must agree.
        in_torch = pending and frame is not None and _in_torch(frame)
        self.wait_samples += bool((cuda and pending - {"gloo"}) or in_torch)
        while frame is not None and not frame.f_code.co_filename.endswith(_LOADER):
            frame = frame.f_back
        self.loader_samples += frame is not None
