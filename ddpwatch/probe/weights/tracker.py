"""Follows one optimizer's parameters: checks a share of them on a schedule that all ranks share."""

from __future__ import annotations

import array
import binascii
import collections
import math
import weakref
import zlib
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from .. import torch_api
from . import memory
from .cuda import DeviceReader
from .finite import FiniteRecord
from .memory import Sentinel
from .replicas import Replicas

if TYPE_CHECKING:
    from .checks import WeightChecks

MAX_TENSORS, MAX_ELEMENTS = 64, 4096  # in one check
KEPT_FINGERPRINTS = 4


class Window(NamedTuple):
    """A run of one parameter's elements."""

    parameter: int  # its index in the optimizer
    start: int
    length: int
    dtype: str
    trained: bool


def parameters_of(optimizer: Any) -> list[Any]:
    found: list[Any] = []
    for group in optimizer.param_groups:
        found += group["params"]
    return found


def share(step: int, count: int) -> tuple[range, int]:
    """The indices of the parameters to check at this step, and how many elements of each.

    The number of shares is odd, so steps that are a power of two apart visit each in turn.
    """
    shares = -(-count // MAX_TENSORS) | 1
    return range(step % shares, count, shares), MAX_ELEMENTS // max(1, -(-count // shares))


def window_start(step: int, elements: int, length: int) -> int:
    return zlib.crc32(str(step).encode()) % -(-elements // length) * length


class Tracker:
    """Used on the thread that steps the optimizer, but for `keep_pace` and the results.

    It keeps no reference to a parameter, since even a weak one makes torch refuse to swap it.
    """

    def __init__(self, checks: WeightChecks, optimizer: Any) -> None:
        self._checks, self.optimizer = checks, weakref.ref(optimizer)
        self.steps = self._rewritten = 0
        self._earlier_steps = max(0, torch_api.steps_of(optimizer) - 1)  # before a checkpoint
        self._in_step = True
        self._due, self._checked = 1, (0, monotonic())
        self._layout: tuple[int, int] | None = None
        self._replicas: Replicas | None = None
        self._origin = ""
        self._counted_from = 0  # the step after which these replicas were first seen
        self._sentinels: list[Sentinel] = []
        self._device = DeviceReader()
        self._pending: tuple[int, list[Window], dict[str, Any] | None] | None = None
        self.finite = FiniteRecord()
        self.fingerprints: collections.deque[dict[str, Any]] = collections.deque(
            maxlen=KEPT_FINGERPRINTS
        )

    def before_step(self, optimizer: Any) -> None:
        """By now the last update is whole, even if other ranks had to send parts of it."""
        if self._in_step:  # a subclass's step calls its base class's, and both run the hooks
            return
        self._in_step, groups = True, optimizer.param_groups
        for sentinel in self._sentinels:
            if not _holds(sentinel, groups) or sentinel.now.raw != sentinel.after_update:
                self._note_rewrite(optimizer)
                break
        if self.steps >= self._due:
            self.check(optimizer)
        elif self._pending or self.finite.suspect:
            self._follow_up(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if not self._in_step:
            return
        self._in_step, groups = False, optimizer.param_groups
        self.steps += 1
        if self._layout is None or self._layout[0] != self._checks.wrappers.made:
            self._bind(optimizer)
        for sentinel in self._sentinels:
            if not _holds(sentinel, groups):
                self._choose_sentinels(optimizer)
                break
            sentinel.after_update = sentinel.now.raw
            if sentinel.first.value & sentinel.exponent == sentinel.exponent:
                self._read_head(optimizer, sentinel.index)
                self._choose_sentinels(optimizer)
                break

    def _note_rewrite(self, optimizer: Any) -> None:
        before = [sentinel.after_update for sentinel in self._sentinels]
        self._choose_sentinels(optimizer)
        if before != [sentinel.after_update for sentinel in self._sentinels]:
            self._rewritten = self.steps - self._counted_from

    def _choose_sentinels(self, optimizer: Any) -> None:
        """The first and the last parameter that are trained, and finite where they are read."""
        groups, self._sentinels = optimizer.param_groups, []
        sizes = [len(group["params"]) for group in groups]
        for order in (1, -1):
            places = ((g, p) for g in range(len(groups))[::order] for p in range(sizes[g])[::order])
            for _, (g, p) in zip(range(MAX_TENSORS), places):
                parameter = groups[g]["params"][p]
                tensor = memory.local(parameter)
                if parameter.requires_grad and tensor.is_cpu and memory.readable(tensor):
                    sentinel = Sentinel(tensor, g, p, sum(sizes[:g]) + p)
                    if sentinel.finite:
                        self._sentinels.append(sentinel)
                        break

    def _bind(self, optimizer: Any) -> None:
        """At the first step, and again if there is a new DDP or the parameters have changed."""
        parameters, before = parameters_of(optimizer), self._replicas
        if self._layout and self._layout[1] != len(parameters):
            self.finite = FiniteRecord()
        self._layout = self._checks.wrappers.made, len(parameters)
        self._replicas = replicas = self._checks.wrappers.replicas_of(parameters)
        self._choose_sentinels(optimizer)
        if replicas and not (before and before.wrappers == replicas.wrappers):
            # Ranks are compared only if they came to this step by the same collectives.
            self._origin = f"{self._checks.next_ordinal(replicas.signature)}-{replicas.sequence()}"
            self._counted_from, self._rewritten = self.steps - 1, 0
            self._due, self._checked = self.steps, (self.steps - 1, monotonic())

    def keep_pace(self) -> None:
        """On the probe's thread: brings the next check forward if the steps have slowed down."""
        if monotonic() - self._checked[1] > 4 * self._checks.interval_s:
            self._due = min(self._due, self._next_due())

    def _next_due(self) -> int:
        """A multiple of a power of two, so that ranks whose pace differs still meet."""
        step, (then, at) = self.steps - self._counted_from, self._checked
        wanted = (self.steps - then) * self._checks.interval_s / max(monotonic() - at, 1e-6)
        stride = 1 << max(0, min(step.bit_length() - 1, math.ceil(math.log2(max(1.0, wanted)))))
        return self._counted_from + (step // stride + 1) * stride

    def check(self, optimizer: Any) -> None:
        self._follow_up(optimizer)
        self._due, self._checked = self._next_due(), (self.steps, monotonic())
        parameters = parameters_of(optimizer)
        if self._layout and self._layout[1] != len(parameters):
            self._bind(optimizer)
        elif not self._sentinels and parameters and parameters[0].is_cpu:
            self._choose_sentinels(optimizer)
        step, replicas = self.steps - self._counted_from, self._replicas
        indices, length = share(step, len(parameters))
        windows = [_window(parameters, index, length, step) for index in indices]
        compared = replicas and replicas.must_be_equal()
        facts = self._facts(replicas, optimizer, step) if replicas and compared else None
        self._read(parameters, [window for window in windows if window], facts)

    def check_last(self, optimizer: Any) -> None:
        """As the script ends. A GPU is left alone then."""
        if not self._in_step and self._sentinels:
            self._due = self.steps
            self.before_step(optimizer)
            self._in_step = False

    def _follow_up(self, optimizer: Any) -> None:
        pending = None if self._checks.captures_graph() else self._pending
        if pending and (data := self._device.result()) is not None:
            self._pending = None
            self._take(*pending, data)
        if (suspect := self.finite.suspect) and not self.finite.confirmed:
            parameters = parameters_of(optimizer)
            tensor = memory.local(parameters[suspect[0]]) if suspect[0] < len(parameters) else None
            if (
                tensor is not None
                and memory.readable(tensor)
                and tensor.numel() >= sum(suspect[1:])
            ):
                self._read(parameters, [Window(*suspect, str(tensor.dtype), True)], None)

    def _read_head(self, optimizer: Any, index: int) -> None:
        """The first element of a sentinel was finite before this update, and is not now."""
        parameters = parameters_of(optimizer)
        self.finite.note_finite(index, 0, 1)
        dtype = str(parameters[index].dtype)
        self._read(parameters, [Window(index, 0, 1, dtype, True)], None)

    def _read(
        self, parameters: list[Any], windows: list[Window], facts: dict[str, Any] | None
    ) -> None:
        pieces = [(memory.local(parameters[w.parameter]), w.start, w.length) for w in windows]
        if all(piece[0].is_cpu for piece in pieces):
            self._take(self.steps, windows, facts, [memory.read(*piece) for piece in pieces])
        elif self._pending is None and self._checks.may_use_cuda():
            self._device.begin(pieces)
            self._pending = self.steps, windows, facts

    def _facts(self, replicas: Replicas, optimizer: Any, step: int) -> dict[str, Any]:
        rate = optimizer.param_groups[0].get("lr")
        return {
            "series": f"{replicas.signature:x}-{self._origin}",
            "members": replicas.members,
            "step": step,
            "earlier_steps": self._earlier_steps + self._counted_from,
            "sequence": replicas.sequence(),
            "rewritten": self._rewritten,
            "sees_rewrites": bool(self._sentinels),
            "unsynced": replicas.unsynced(),
            "rate": rate if type(rate) is float and math.isfinite(rate) else None,
        }

    def _take(
        self, steps: int, windows: list[Window], facts: dict[str, Any] | None, data: list[bytes]
    ) -> None:
        sums, kept, replicas = array.array("f"), [], self._replicas
        for window, raw in zip(windows, data):
            values = memory.values(raw, window.dtype)
            total = sum(values)
            self.finite.note(window, values, total, self._earlier_steps + steps)
            if facts and replicas and window.parameter in replicas.names:
                sums.extend(_sum_and_norm(values, total))
                kept.append(window)
        if self.finite.suspect and not self.finite.name:
            self.finite.name = self._name(self.finite.suspect[0])
        if facts and replicas and kept:
            self.fingerprints.append(
                {
                    **facts,
                    "at": monotonic(),
                    "sums": binascii.b2a_base64(sums.tobytes(), newline=False).decode(),
                    "names": [replicas.names[window.parameter] for window in kept],
                    "late": [n for n, w in enumerate(kept) if w.parameter in replicas.late],
                    "half": any(window.dtype.endswith("16") for window in kept),
                }
            )

    def _name(self, index: int) -> str:
        optimizer, replicas = self.optimizer(), self._replicas
        if replicas and index in replicas.names:
            return replicas.names[index]
        found = optimizer and self._checks.name_of(parameters_of(optimizer)[index])
        return found or f"parameter {index} of the optimizer"


def _holds(sentinel: Sentinel, groups: list[dict[str, Any]]) -> bool:
    """Whether the sentinel's memory is still its parameter's."""
    try:
        parameter = groups[sentinel.group]["params"][sentinel.position]
        return bool(getattr(parameter, "_local_tensor", parameter).data_ptr() == sentinel.address)
    except (IndexError, RuntimeError):
        return False


def _window(parameters: list[Any], index: int, length: int, step: int) -> Window | None:
    parameter = parameters[index]
    tensor = memory.local(parameter)
    if not (tensor.is_cpu or tensor.is_cuda) or not memory.readable(tensor):
        return None
    elements = tensor.numel()
    start = window_start(step, elements, length) if elements > length else 0
    trained = parameter.is_leaf and parameter.grad is not None
    return Window(index, start, min(length, elements - start), str(tensor.dtype), trained)


def _sum_and_norm(values: Sequence[float], total: float) -> tuple[float, float]:
    """Two numbers, since a softmax's gradients leave the sum of its bias as it is."""
    if total == -math.inf:  # a mask
        values = [value for value in values if value != -math.inf]
        total = sum(values)
    return total, math.hypot(*values)
