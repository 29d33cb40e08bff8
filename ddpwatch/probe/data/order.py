"""Notices a loader that should shuffle, and gives one order in every epoch of training."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

from .. import frames, interruptions
from ..progress import Progress
from ..stacks import source
from . import digests

EPOCHS = 3  # a script may well run one epoch twice, as after a search for the learning rate
MIN_INDICES = 16
MAX_STEPS_A_BATCH = 8  # with more, it is validation data that is drawn now and then
MAX_DATASETS = 16


class Epoch:
    """One pass of one loader."""

    def __init__(self, sampler: Any, steps: int) -> None:
        self.distributed = "epoch" in frames.fields(sampler)
        self.frame = source.script_line()
        self.indices: list[int] = []  # the first ones
        self.batches = 0
        self.batch: list[digests.TensorDigest] | None = None  # an early one
        self.began = self.steps = steps  # the script's steps, at its first and its latest batch
        self.optimizer: Callable[[], Any] = type(None)

    @property
    def trains(self) -> bool:
        return 0 < self.steps - self.began <= MAX_STEPS_A_BATCH * self.batches

    def repeats(self, earlier: Epoch) -> bool:
        """A dataset may reorder itself, so some of the data must be equal too, such as labels."""
        pairs = list(zip(self.batch or (), earlier.batch or ()))
        is_same_data = not pairs or any(new == old and not new.is_uniform for new, old in pairs)
        optimizer = self.optimizer()
        is_same_trial = optimizer is not None and optimizer is earlier.optimizer()
        return self.indices == earlier.indices and is_same_data and is_same_trial


def _shuffler(sampler: Any) -> Any:
    """Finds the sampler that is meant to shuffle, inside any that batch or shard its indices."""
    data = sys.modules["torch.utils.data"]
    randoms = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
    for _ in range(4):
        fields = frames.fields(sampler)
        if issubclass(type(sampler), randoms) or fields.get("shuffle") is True:
            return sampler
        sampler = fields.get("sampler", fields.get("batch_sampler"))
    return None


class EpochOrder:
    """The thread that iterates a loader writes it. It keeps no object of the script's alive."""

    def __init__(self, progress: Progress, may_read: Callable[[Any], bool]) -> None:
        self._progress = progress
        self._may_read = may_read
        self._running: weakref.WeakKeyDictionary[Any, Epoch | None] = weakref.WeakKeyDictionary()
        self._alike: dict[int, list[Epoch]] = {}  # by the dataset's id; the latest, which repeat
        self.found: dict[str, Any] | None = None

    def note(self, iterator: Any, indices: Any) -> None:
        """Is told of each batch of indices that a loader's iterator draws."""
        if not iterator._num_yielded and not getattr(iterator, "_send_idx", 0):
            self._begin(iterator)
        if (epoch := self._running.get(iterator)) is None:
            return
        epoch.batches += 1
        epoch.steps = self._progress.eager_steps
        if len(epoch.indices) < MIN_INDICES:
            listed = indices[:MIN_INDICES] if type(indices) is list else [indices]
            epoch.indices += [index for index in listed if type(index) is int]
        if len(epoch.indices) >= MIN_INDICES and epoch.trains and epoch.batch is not None:
            self._running[iterator] = None
            self._compare(id(iterator._dataset), epoch)

    def _begin(self, iterator: Any) -> None:
        sampler = None if self.found else _shuffler(iterator._index_sampler)
        epoch = None if sampler is None else Epoch(sampler, self._progress.eager_steps)
        self._running[iterator] = epoch
        if epoch:
            self._catch_batch(weakref.ref(iterator), epoch)

    def _catch_batch(self, reference: Callable[[], Any], epoch: Epoch) -> None:
        """Shadows a method of this one iterator, for one call."""

        def next_data() -> Any:
            iterator = reference()
            del iterator._next_data
            batch = iterator._next_data()
            try:
                epoch.batch = digests.of(batch, self._may_read) or []
            except Exception as error:
                interruptions.pass_on(error)
                epoch.batch = None
            return batch

        reference()._next_data = next_data

    def _compare(self, dataset: int, epoch: Epoch) -> None:
        epoch.optimizer = self._progress.last_optimizer
        earlier = self._alike.pop(dataset, [])
        alike = [*earlier, epoch] if earlier and epoch.repeats(earlier[-1]) else [epoch]
        self._alike = dict([*self._alike.items(), (dataset, alike)][-MAX_DATASETS:])
        if len(alike) >= EPOCHS:
            self.found = {
                "step": epoch.began,
                "epochs": len(alike),
                "distributed": epoch.distributed,
                "frame": epoch.frame,
            }
