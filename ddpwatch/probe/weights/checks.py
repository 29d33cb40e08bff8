"""The hooks of the weight checks, and what they have found."""

from __future__ import annotations

import collections
import contextlib
import weakref
from time import monotonic
from typing import Any

from .. import frames, interruptions
from ..hooks.wrapping import note_calls
from ..process import ProbedProcess
from ..protocol import WeightsRequest
from . import reading
from .replicas import Wrappers
from .scaler import SkipCounter
from .tracker import Tracker

MAX_OPTIMIZERS = 8
REPORTED_S = 5.0  # for how long a fingerprint is repeated in heartbeats


class WeightChecks:
    """The hooks run on the script's threads. After an error of their own, the checks stop."""

    def __init__(self) -> None:
        self.wrappers = Wrappers()

    def begin(self, process: ProbedProcess) -> None:
        """Starts afresh, as a forked child must."""
        self._process = process
        self._on = self._cuda = self._has_failed = False
        self.interval_s = 1.0
        self._trackers: dict[int, Tracker] = {}  # by the id of a live optimizer
        self._retired: collections.deque[Tracker] = collections.deque(maxlen=MAX_OPTIMIZERS)
        self._scalers: weakref.WeakKeyDictionary[Any, SkipCounter] = weakref.WeakKeyDictionary()
        self._ordinals: collections.Counter[int] = collections.Counter()
        self._skipped = 0

    def configure(self, settings: WeightsRequest | None) -> None:
        self._on = settings is not None and not self._has_failed
        if settings:
            self._cuda = bool(settings["cuda"])
            self.interval_s = float(settings["interval_s"])

    def hook_wrappers(self) -> bool:
        name = "DistributedDataParallel._build_debug_param_to_name_mapping"
        return note_calls("torch.nn.parallel.distributed", name, self.wrappers.note)

    # For trackers and counters

    def may_read(self, tensor: Any) -> bool:
        is_hidden = not (self._process.graphs.capturing or reading.is_observed())
        return is_hidden and reading.is_allowed(tensor, self._cuda)

    def replicas_differ(self) -> bool:
        return self._process.unsound() is not None

    def next_ordinal(self, signature: int) -> int:
        """Tells apart the trials of one model that a process trains one after another."""
        self._ordinals[signature] += 1
        return self._ordinals[signature]

    # Hooks

    def before_step(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        if tracker := self._trackers.get(id(optimizer)):
            try:
                tracker.before_step(optimizer)
            except Exception as error:
                self._give_up(error)

    def after_step(self, optimizer: Any) -> None:
        try:
            if tracker := self._trackers.get(id(optimizer)) or self._adopt(optimizer):
                tracker.after_step(optimizer)
        except Exception as error:
            self._give_up(error)

    def _adopt(self, optimizer: Any) -> Tracker | None:
        if not self._on or len(self._trackers) >= MAX_OPTIMIZERS:
            return None
        tracker = self._trackers[id(optimizer)] = Tracker(self, optimizer)
        weakref.finalize(optimizer, self._retire, id(optimizer)).atexit = False
        return tracker

    def _retire(self, key: int) -> None:
        if tracker := self._trackers.pop(key, None):
            self._retired.append(tracker)

    def before_scaler_update(self, scaler: Any) -> None:
        try:
            if self._on:
                if (counter := self._scalers.get(scaler)) is None:
                    counter = self._scalers[scaler] = SkipCounter()
                counter.before_update(scaler, self.interval_s, self.may_read)
                self._skipped = self._skipped or counter.ruinous
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        interruptions.pass_on(error)
        self._on = False
        self._trackers = {}
        self._has_failed = True
        self._process.error = frames.text(f"the weights are no longer checked: {error!r}")

    def at_exit(self) -> None:
        for tracker in list(self._trackers.values()):
            if (optimizer := tracker.optimizer()) is not None:
                with contextlib.suppress(Exception):  # its process group may be gone
                    tracker.check_last(optimizer)

    @property
    def is_on(self) -> bool:
        return self._on

    def still_weights(self) -> dict[str, Any] | None:
        """Says why nothing is learnt, if that holds for every optimizer that takes steps."""
        trackers = list(self._trackers.values())
        found = [tracker.stillness.found for tracker in trackers]
        return found[0] if found and all(found) and len(found) < MAX_OPTIMIZERS else None

    def describe(self, ended: bool) -> dict[str, Any] | None:
        live = list(self._trackers.values())
        trackers = [*list(self._retired), *live]
        if not (trackers or self._skipped):
            return None
        for tracker in live:
            tracker.keep_pace()
        since = 0.0 if ended else monotonic() - REPORTED_S
        # A script that has let go of an optimizer with NaN weights may have begun a sound trial.
        found = (tracker.finite.describe(ended) for tracker in live or trackers[-1:])
        return {
            "fingerprints": [f for t in trackers for f in list(t.fingerprints) if f["at"] > since],
            "not_finite": next(filter(None, found), None),
            "skipped": self._skipped,
        }
