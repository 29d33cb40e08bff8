"""Samples of the training thread: whether it moves, and what it waits for."""

from __future__ import annotations

from time import monotonic
from types import FrameType

from . import frames, libc
from .recorder import Key

_WAITS_IN = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/", "torch/futures/")


class Motion:
    def __init__(self) -> None:
        self._tripwire = libc.Tripwire()
        self._fingerprint, self.moved_at = 0, monotonic()
        self.samples = self.wait_samples = self.loader_samples = 0

    def sample(
        self,
        now: float,
        current: dict[int, FrameType],
        training: int,
        unfinished: list[Key],
        use_tripwire: bool,
        cuda: bool,
    ) -> None:
        frame = current.get(training)
        known = frames.python_threads()
        # On CUDA, backward runs in threads of autograd's own; DataParallel has workers too.
        helpers = [
            f for i, f in current.items() if i not in known or known[i].name.endswith("(_worker)")
        ]
        fingerprint = hash(tuple(map(frames.fingerprint, [frame, *helpers])))
        if (use_tripwire and self._tripwire.tripped()) or fingerprint != self._fingerprint:
            self._fingerprint, self.moved_at = fingerprint, now
        files = [f.f_code.co_filename for f in frames.walk(frame)]
        self.samples += 1
        # A GPU waits while the CPU runs ahead. On gloo the counters of an idle group can differ,
        # so the stack must agree.
        self.wait_samples += (cuda and any(name != "gloo" for name, _ in unfinished)) or bool(
            unfinished and files and any(part in files[0] for part in _WAITS_IN)
        )
        self.loader_samples += any(file.endswith("utils/data/dataloader.py") for file in files)
