"""Compares the ranks' fingerprints of one model, and says why they have drifted apart."""

import math
from array import array
from dataclasses import dataclass, replace

from ddpwatch import text
from ddpwatch.model import Cause, Fingerprint, Ruin, Spans, Unsynced, members_of, spans_of

TOLERANCE = 1e-4  # of the norm; unlike hardware may round differently
HALF_TOLERANCE = 1e-2
MAX_WAITING_STEPS = 64
# How many steps a difference must last. Local SGD averages its weights now and then, and looks
# like any of these faults until it has.
LASTS = 32
LASTS_UNAVERAGED = 64
LASTS_NO_SYNC = 100
LASTS_TO_THE_END = 16
LASTS_S = 3.0

Readings = dict[Fingerprint, set[int]]  # of one step, each with the ranks that gave it


@dataclass(frozen=True, slots=True)
class _Difference:
    parameter: str
    odd: set[int]  # the minority, or all ranks if there is no majority
    late: bool
    readings: Readings
    at: float

    @property
    def first(self) -> Fingerprint:
        return next(iter(self.readings))


class Series:
    """The steps of one optimizer on one group of ranks. Told of each fingerprint, in any order."""

    def __init__(self) -> None:
        self._waiting: dict[int, Readings] = {}
        self._names: dict[int, tuple[str, ...]] = {}  # by step; few nodes send them
        self._compared = self._rewritten = 0
        self._open: dict[str, _Difference] = {}  # the first sighting of each, since it was equal
        self._latest: _Difference | None = None
        self._patience = 1  # grows when the ranks show that they come together again

    @property
    def suspect(self) -> bool:
        return bool(self._open) and self._patience == 1 and self.is_ddps

    @property
    def is_ddps(self) -> bool:
        """Returns False for parameters outside DDP, which may differ by design."""
        return self._latest is None or not self._latest.first.outside

    def add(self, ranks: Spans, fingerprint: Fingerprint) -> None:
        if fingerprint.step > self._compared:
            readings = self._waiting.setdefault(fingerprint.step, {})
            if fingerprint.names:
                self._names[fingerprint.step] = fingerprint.names
            readings.setdefault(replace(fingerprint, names=()), set()).update(members_of(ranks))

    def compare(self, now: float) -> None:
        """A step is compared once all members have reported it, or else as it is forgotten."""
        steps = sorted(self._waiting)
        for position, step in enumerate(steps):
            readings = self._waiting[step]
            members = sum(len(range(*span)) for span in next(iter(readings)).members)
            heard = sum(map(len, readings.values()))
            if heard >= members or len(steps) - position > MAX_WAITING_STEPS:
                if heard > 1:
                    self._compared = step
                    self._compare(now, readings, self._names.get(step, ()), members)
                del self._waiting[step]
        self._waiting = {step: r for step, r in self._waiting.items() if step > self._compared}
        self._names = {step: n for step, n in self._names.items() if step in self._waiting}

    def _compare(
        self, now: float, readings: Readings, names: tuple[str, ...], members: int
    ) -> None:
        prints = list(readings)
        rewritten = [each.rewritten for each in prints]
        # A rank that trained alone and then sent its weights is at another step than it seems.
        offset = len({each.lone_steps for each in prints}) > 1
        if offset or any(len(each.sums) != 8 * len(names) for each in prints):
            return
        if min(rewritten) > self._rewritten:
            self._rewritten = min(rewritten)
            self._forgive()
        if len({each.sums for each in prints}) == 1:
            if not self._open.keys().isdisjoint(names):
                self._forgive()
            return
        sums = [(ranks, array("f", each.sums)) for each, ranks in readings.items()]
        tolerance = HALF_TOLERANCE if prints[0].half else TOLERANCE
        for position, name in enumerate(names):
            pairs = [(ranks, both[2 * position], both[2 * position + 1]) for ranks, both in sums]
            if odd := _odd_ranks(pairs, tolerance, members):
                self._latest = _Difference(name, odd, position in prints[0].late, readings, now)
                self._open.setdefault(name, self._latest)
            else:
                self._open.pop(name, None)

    def _forgive(self) -> None:
        self._patience = min(64, self._patience * 4) if self._open else self._patience
        self._open = {}

    def ruin(self, now: float, *, ended: bool) -> Ruin | None:
        first = next(iter(self._open.values()), None)
        latest = self._latest
        if first is None or latest is None:
            return None
        lasts, why = _explain(first, latest)
        steps = latest.first.step - first.first.step
        lasted = steps >= lasts * self._patience and now - first.at >= LASTS_S
        if not lasted and not (ended and self._patience == 1 and steps >= LASTS_TO_THE_END):
            return None
        step = first.first.step + first.first.earlier_steps
        odd = first.odd
        ranks = text.name_ranks(odd)
        all_odd = len(odd) == sum(map(len, first.readings.values()))
        how = f"between {ranks}" if all_odd else f"on {ranks} from the rest"
        summary = f"`{first.parameter}` differs {how}, as first seen at step {step}"
        certain = lasts != LASTS_NO_SYNC and self.is_ddps
        return Ruin(
            Cause.REPLICAS_DIVERGED,
            summary,
            why,
            spans_of(odd),
            first.parameter,
            step,
            certain=certain,
        )


def _odd_ranks(
    pairs: list[tuple[set[int], float, float]], tolerance: float, members: int
) -> set[int]:
    """Empty if all agree, or if some value is not finite, which has an alarm of its own."""
    if not all(math.isfinite(total + norm) for _, total, norm in pairs):
        return set()
    # If some value has a majority, the median is among them.
    ordered = sorted(pairs, key=lambda pair: (pair[2], pair[1]))
    seen = 0
    half = sum(len(ranks) for ranks, _, _ in pairs) / 2
    _, total, norm = next(pair for pair in ordered if (seen := seen + len(pair[0])) >= half)
    odd = set[int]()
    usual = set[int]()
    for ranks, own_total, own_norm in pairs:
        gap = max(abs(own_total - total), abs(own_norm - norm))
        (odd if gap > tolerance * max(norm, own_norm) else usual).update(ranks)
    return odd | usual if odd and 2 * len(usual) <= members else odd


def _explain(first: _Difference, latest: _Difference) -> tuple[int, str]:
    """Says how many steps the difference must last, and its likely cause with the fix."""
    before = first.first
    now = latest.first
    prints = list(latest.readings)
    counted = before.sequence is not None and now.sequence is not None
    few_collectives = counted and (now.sequence or 0) - (before.sequence or 0) < (
        now.step - before.step
    )
    if now.outside:
        return LASTS_UNAVERAGED, (
            "the optimizer trains it, but it is in no module that DDP wraps, so its gradient is not"
            " averaged. Make it part of the wrapped model. If each rank is meant to have its own,"
            " nothing is wrong."
        )
    if now.unsynced is Unsynced.NO_SYNC and (before.unsynced or few_collectives):
        return LASTS_NO_SYNC, (
            "the last forward pass of each step runs under no_sync(), so no gradient is averaged."
            " Run the last micro-batch outside it. If this is local SGD, nothing is wrong."
        )
    if now.unsynced is Unsynced.BYPASS or few_collectives:
        return LASTS_UNAVERAGED, (
            "the forward pass does not go through DDP, so no gradient is averaged. Call the"
            " wrapper, as in model(x), and not model.module or the model that it wraps."
        )
    if first.late:
        return LASTS_UNAVERAGED, (
            "it was frozen or absent when DDP wrapped the model, so its gradient is not averaged."
            " Change the model first, and wrap it afterwards."
        )
    if len(rates := {each.rate for each in prints if each.rate is not None}) > 1:
        return LASTS, (
            f"the learning rate differs between ranks, from {min(rates):g} to {max(rates):g}. Step"
            " the schedule on every rank, and with the same metric."
        )
    if len({each.sequence for each in prints}) > 1:
        return LASTS, (
            "some ranks have skipped an optimizer.step() that the others took. Decide on all ranks"
            " together, with an all_reduce of the condition."
        )
    fewest = min(each.versions for each in prints)
    changed = [each for each in prints if each.rewritten or each.versions > fewest]
    writers = [rank for each in changed for rank in latest.readings[each]]
    if writers:
        return LASTS, (
            f"weights were changed outside the optimizer on {text.name_ranks(writers)}. Load or"
            " reset them alike on every rank, or broadcast them afterwards."
        )
    return LASTS, (
        "gradients are averaged, so the ranks began with different weights or optimizer states,"
        " or treat the gradients differently. Load checkpoints on every rank, and initialize"
        " layers before DDP wraps the model."
    )
