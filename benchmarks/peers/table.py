"""Readings against their targets, as a Markdown table."""

import math
from collections.abc import Iterator
from statistics import median, stdev

from .measures import DEADLOCK_STEPS_S, STEPS_S, Readings

COLUMNS = ("torchrun", "ft_launcher", "ddpwatch")
FLAT_MB = 2.0
Judgement = tuple[str, str, bool]  # the target, the figure that is held against it, and whether met


def _cell(values: list[float]) -> str:
    if not values:
        return ""
    digits = 0 if median(values) >= 120 else 1 if median(values) >= 10 else 2
    digits += median(values) < 2 and max(values) - min(values) < 0.1
    middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def step_time(ours: list[float], theirs: list[float]) -> Judgement:
    """By the ratios within rounds. The noise is two standard errors of those."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    noise = 2 * stdev(ratios) / math.sqrt(len(ratios)) if len(ratios) > 1 else 0.0
    ratio = median(ratios)
    met = ratio <= 1 + max(0.005, noise)
    return "1.005×, or within noise", f"{ratio:.3f}× ± {noise:.3f}", met


def times(ours: list[float], theirs: list[float], limit: float) -> Judgement:
    ratio = median(ours) / median(theirs)
    return f"{limit:g}×", f"{ratio:.2f}×", ratio <= limit


def added(ours: list[float], theirs: list[float], limit: float, unit: str) -> Judgement:
    more = median(ours) - median(theirs)
    return f"+{limit:g}{unit}", f"{more:+.2f}{unit}", more <= limit


def at_most(ours: list[float], limit: float, unit: str) -> Judgement:
    return f"{limit:g}{unit}", f"{median(ours):.2f}{unit}", median(ours) <= limit


def _rows(readings: Readings) -> Iterator[tuple[str, str, Judgement]]:
    def ours(measure: str) -> list[float]:
        return readings[measure]["ddpwatch"]

    def both(measure: str) -> tuple[list[float], list[float]]:
        return ours(measure), readings[measure]["torchrun"]

    for name in (f"{size}, {way}" for size in STEPS_S for way in ("eager", "compiled")):
        yield f"step of about {name} (ms)", name, step_time(*both(name))
    yield "launch to first step (s)", "launch", times(*both("launch"), 1.05)
    yield "memory beside the ranks (MB)", "node memory", added(*both("node memory"), 40, " MB")
    yield "memory of a rank (MB)", "rank memory", added(*both("rank memory"), 5, " MB")
    title = "growth over a run ten times as long (MB)"
    yield title, "growth", at_most(ours("growth"), FLAT_MB, " MB")
    for step_s in DEADLOCK_STEPS_S:
        for what, words, limit in (("verdict", "verdict", 3), ("gone", "all ranks gone", 6)):
            name = f"{what} {step_s}"
            yield (
                f"deadlock to {words}, {step_s} s steps (s)",
                name,
                at_most(ours(name), limit, " s"),
            )
    yield "kill to first step, cold (s)", "cold", times(*both("cold"), 1.1)
    title = "kill to first step, `--warm-restart` (s)"
    yield title, "warm", times(ours("warm"), readings["cold"]["torchrun"], 0.25)


def render(readings: Readings) -> str:
    lines = [("Measure", *COLUMNS, "Target: at most", "Measured", "Result"), ("---",) * 7]
    for title, measure, (target, figure, met) in _rows(readings):
        cells = (_cell(readings[measure][name]) for name in COLUMNS)
        lines.append((title, *cells, target, figure, "met" if met else "**missed**"))
    beside = median(readings["standby memory"]["warm"]) - median(
        readings["node memory"]["ddpwatch"]
    )
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"{table}\n\nUnder `--warm-restart`, each standby adds {beside / 2:.0f} MB."
