"""Follows one optimizer's parameters: checks a share of them on a schedule that all ranks share."""

from __future__ import annotations

import array
import binascii
import collections
import contextlib
import math
import weakref
import zlib
from time import monotonic
from typing import Any, Protocol, Sequence

from .. import torch_api
from . import names, reading
from .finite import FiniteRecord
from .reading import Window
from .replicas import Replicas, Wrappers
from .rewrites import RewriteWatch
from .stillness import Stillness

MAX_TENSORS = 64  # in one check
MAX_ELEMENTS = 4096
KEPT_FINGERPRINTS = 8
EARLY_CHECKS = 8  # each time that the number of steps doubles, so that a brief job is checked too


class TrackerOwner(Protocol):
    """What all trackers of a process share."""

    wrappers: Wrappers
    interval_s: float

    def may_read(self, tensor: Any) -> bool: ...

    def replicas_differ(self) -> bool: ...

    def next_ordinal(self, signature: int) -> int: ...


def parameters_of(optimizer: Any) -> list[Any]:
    found: list[Any] = []
    for group in optimizer.param_groups:
        found += group["params"]
    return found


def share(step: int, count: int) -> tuple[range, int]:
    """Returns the indices of the parameters to check at this step, and how many elements of each.

    The number of shares is odd, so steps that are a power of two apart visit each in turn.
    """
    shares = -(-count // MAX_TENSORS) | 1
    return range(step % shares, count, shares), MAX_ELEMENTS // max(1, -(-count // shares))


def window_start(step: int, elements: int, length: int) -> int:
    return zlib.crc32(str(step).encode()) % -(-elements // length) * length


class Tracker:
    """The thread that steps the optimizer writes all of its state, except for `_sooner`.

    It keeps no reference to a parameter, since even a weak one makes torch refuse to swap it.
    """

    def __init__(self, checks: TrackerOwner, optimizer: Any) -> None:
        self._checks = checks
        self.optimizer = weakref.ref(optimizer)
        self.steps = 0
        self._earlier_steps = max(0, torch_api.steps_of(optimizer) - 1)  # before a checkpoint
        self._in_step = True
        self._due = 1
        self._checked = (0, monotonic())
        self._sooner = self._checked, math.inf  # after that check, the next is due at this step
        self._layout: tuple[int, int] | None = None
        self._replicas: Replicas | None = None
        self._origin = ""
        self._counted_from = 0  # the step after which these replicas were first seen
        self._sequence: int | None = None  # of DDP's group, at the last step
        self._lone_steps = 0  # in which that group had no collective
        self._rewrites: RewriteWatch | None = None
        self._watched = (0, 0)  # the group and position of the parameter that it watches
        self.finite = FiniteRecord()
        self.stillness = Stillness()
        self.fingerprints: collections.deque[dict[str, Any]] = collections.deque(
            maxlen=KEPT_FINGERPRINTS
        )

    def before_step(self, optimizer: Any) -> None:
        """By now the last update is whole, even if other ranks had to send parts of it."""
        if self._in_step:  # a subclass's step calls its base class's, and both run the hooks
            return
        self._in_step = True
        if self._rewrites and (tensor := self._watched_tensor(optimizer)) is not None:
            self._rewrites.before_step(tensor, self.steps - self._counted_from)
        after, sooner = self._sooner
        if self.steps >= self._due or (self.steps >= sooner and after is self._checked):
            self.check(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if not self._in_step:
            return
        self._in_step = False
        self.steps += 1
        if self._layout is None or self._layout[0] != self._checks.wrappers.made:
            self._bind(optimizer)
        elif self._replicas and self._sequence is not None:
            before = self._sequence
            self._sequence = self._replicas.sequence()
            self._lone_steps += before == self._sequence
        if self._rewrites and (tensor := self._watched_tensor(optimizer)) is not None:
            self._rewrites.after_step(tensor)

    def _is_readable(self, tensor: Any) -> bool:
        return self._checks.may_read(tensor) and reading.is_dense(tensor)

    def _watched_tensor(self, optimizer: Any) -> Any:
        group, position = self._watched
        with contextlib.suppress(IndexError):
            tensor = reading.local(optimizer.param_groups[group]["params"][position])
            return tensor if self._is_readable(tensor) else None

    def _watch_rewrites(self, optimizer: Any) -> None:
        trained = (
            (group, position)
            for group, each in enumerate(optimizer.param_groups)
            for position, parameter in enumerate(each["params"])
            if parameter.requires_grad
        )
        self._rewrites = RewriteWatch()
        self._watched = next(trained, (0, 0))

    def _bind(self, optimizer: Any) -> None:
        """Runs at the first step, and again for a new DDP or for other parameters."""
        parameters = parameters_of(optimizer)
        before = self._replicas
        if self._layout and self._layout[1] != len(parameters):
            self.finite = FiniteRecord()
        self._layout = self._checks.wrappers.made, len(parameters)
        self._replicas = replicas = self._checks.wrappers.replicas_of(parameters)
        self._sequence = replicas.sequence() if replicas else None
        if replicas and not (before and before.wrappers == replicas.wrappers):
            # Ranks are compared only if they came to this step by the same collectives.
            self._origin = f"{self._checks.next_ordinal(replicas.signature)}-{self._sequence}"
            self._counted_from = self.steps - 1
            self._lone_steps = 0
            self._rewrites = None
            self._due = self.steps
            self._checked = (self.steps - 1, monotonic())

    def keep_pace(self) -> None:
        """Brings the next check forward if the steps have slowed down.

        The probe's thread calls it.
        """
        checked = self._checked
        after, sooner = self._sooner
        if monotonic() - checked[1] > 4 * self._checks.interval_s:
            self._sooner = checked, min(self._next_due(), sooner if after is checked else math.inf)

    def _next_due(self) -> int:
        """Returns a multiple of a power of two, so that ranks whose pace differs still meet."""
        step = self.steps - self._counted_from
        then, at = self._checked
        wanted = (self.steps - then) * self._checks.interval_s / max(monotonic() - at, 1e-6)
        most = (step // EARLY_CHECKS).bit_length() - 1
        stride = 1 << max(0, min(most, math.ceil(math.log2(max(1.0, wanted)))))
        return self._counted_from + (step // stride + 1) * stride

    def check(self, optimizer: Any) -> None:
        self._due = self._next_due()
        self._checked = (self.steps, monotonic())
        parameters = parameters_of(optimizer)
        if self._layout and self._layout[1] != len(parameters):
            self._bind(optimizer)
        step = self.steps - self._counted_from
        replicas = self._replicas
        indices, length = share(step, len(parameters))
        readable = (i for i in indices if self._is_readable(reading.local(parameters[i])))
        windows = [_window(parameters[index], index, length, step) for index in readable]
        values = self._read(optimizer, parameters, windows)
        if windows and replicas and replicas.must_be_equal():
            may_differ = replicas.unsynced() or self._lone_steps or self._checks.replicas_differ()
            if may_differ and self._rewrites is None:
                self._watch_rewrites(optimizer)
            facts = self._facts(replicas, optimizer, step)
            facts["versions"] = sum(parameters[window.parameter]._version for window in windows)
            readings = list(zip(windows, values))
            self._add_fingerprint(replicas.names, readings, facts)
            series = f"{facts['series']}-{replicas.outside_signature:x}"
            outside = {**facts, "series": series, "outside": True}
            self._add_fingerprint(replicas.outside, [r for r in readings if r[0].trained], outside)

    def check_last(self, optimizer: Any) -> None:
        """Runs as the script ends.

        A GPU that still has work is left alone, since it may be hung.
        """
        tensors = map(reading.local, parameters_of(optimizer))
        by_device = {tensor.device: tensor for tensor in tensors if self._checks.may_read(tensor)}
        if not self._in_step and all(map(reading.is_idle, by_device.values())):
            self.check(optimizer)

    def _read(self, optimizer: Any, parameters: list[Any], new: list[Window]) -> list[list[float]]:
        """Also reads again the window that was seen not to be finite, and some of the last."""
        suspect = self.finite.suspect if not self.finite.confirmed else None
        windows = [*new, *self._still_there(parameters, [suspect] if suspect else [])]
        again = self._still_there(parameters, [each[:3] for each in self.stillness.windows])
        pieces = [(reading.local(parameters[w.parameter]), *w[1:3]) for w in (*windows, *again)]
        found = reading.read(pieces)
        if self._in_step and new:  # at exit, the gradients are gone
            self.stillness.compare(
                found[len(windows) :], optimizer, self._earlier_steps + self.steps
            )
            self.stillness.keep(new, found)
        for window, values in zip(windows, found):
            self.finite.note(window, values, self._earlier_steps + self.steps)
        if (suspect := self.finite.suspect) and not self.finite.name:
            known = self._replicas.names.get(suspect[0]) if self._replicas else None
            self.finite.name = known or names.find(parameters, [suspect[0]])[suspect[0]]
        return found

    def _still_there(
        self, parameters: list[Any], places: list[tuple[int, int, int]]
    ) -> list[Window]:
        found = []
        for index, start, length in places:
            tensor = reading.local(parameters[index]) if index < len(parameters) else None
            if (
                tensor is not None
                and self._is_readable(tensor)
                and tensor.numel() >= start + length
            ):
                found.append(Window(index, start, length, str(tensor.dtype), True))
        return found

    def _facts(self, replicas: Replicas, optimizer: Any, step: int) -> dict[str, Any]:
        rate = optimizer.param_groups[0].get("lr")
        return {
            "series": f"{replicas.signature:x}-{self._origin}",
            "members": replicas.members,
            "step": step,
            "earlier_steps": self._earlier_steps + self._counted_from,
            "sequence": replicas.sequence(),
            "lone_steps": self._lone_steps,
            "rewritten": self._rewrites.last_step() if self._rewrites else 0,
            "unsynced": replicas.unsynced(),
            "rate": rate if type(rate) is float and math.isfinite(rate) else None,
        }

    def _add_fingerprint(
        self,
        named: dict[int, str],
        readings: list[tuple[Window, list[float]]],
        facts: dict[str, Any],
    ) -> None:
        kept = [(window, values) for window, values in readings if window.parameter in named]
        if not kept or self._replicas is None:
            return
        sums = array.array("f", [each for _, values in kept for each in _sum_and_norm(values)])
        self.fingerprints.append(
            {
                **facts,
                "at": monotonic(),
                "sums": binascii.b2a_base64(sums.tobytes(), newline=False).decode(),
                "names": [named[window.parameter] for window, _ in kept],
                "late": [n for n, (w, _) in enumerate(kept) if w.parameter in self._replicas.late],
                "half": any(window.dtype.endswith("16") for window, _ in kept),
            }
        )


def _window(parameter: Any, index: int, length: int, step: int) -> Window:
    tensor = reading.local(parameter)
    elements = tensor.numel()
    start = window_start(step, elements, length) if elements > length else 0
    trained = parameter.is_leaf and parameter.grad is not None
    return Window(index, start, min(length, elements - start), str(tensor.dtype), trained)


def _sum_and_norm(values: Sequence[float]) -> tuple[float, float]:
    """Two numbers, since a softmax's gradients leave the sum of its bias as it is."""
    total = sum(values)
    if total == -math.inf:  # a mask
        values = [value for value in values if value != -math.inf]
        total = sum(values)
    return total, math.hypot(*values)
