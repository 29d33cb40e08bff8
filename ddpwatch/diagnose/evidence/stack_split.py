"""Where the ranks' stacks part: the last frame that they share, and the call that each side made.

Under a trainer library every rank's own line is `train()`, so only this shows what differs.
"""

import builtins
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ddpwatch import text
from ddpwatch.diagnose.evidence import phases
from ddpwatch.diagnose.verdicts import are, have
from ddpwatch.model import Frame, RankSample, Thread

MAX_SIDES_SHOWN = 3
_CALL = re.compile(r"([A-Za-z_]\w*)\(")
# Functions that only pass a call on: decorators, context managers and nn.Module's dispatch.
_WRAPPER = re.compile(r"_?(wrap|decorat|inner|fn$|func$|new_\w+$|helper$)|__\w+__$|\w*call_impl$|<")
_NATIVE = {*dir(builtins), "item", "cpu", "to", "detach", "tolist", "numpy", "mean", "append"}
_PROCESS_START = ("/multiprocessing/process.py", "/torch/multiprocessing/spawn.py")

Stack = tuple[Frame, ...]  # here always outermost first


@dataclass(frozen=True, slots=True)
class Side:
    """Ranks that made the same call from the common frame."""

    ranks: tuple[RankSample, ...]
    frames: Stack  # the first rank's, from the common frame inward; none if the script has ended

    @property
    def numbers(self) -> list[int]:
        return [rank.rank for rank in self.ranks]

    @property
    def call(self) -> str:
        """Returns the function that it called, by the name that the user would look for."""
        on_line = _CALL.findall(self.frames[0].code or "")
        inner = self.frames[1:]
        if not inner:
            return phases.callee(Thread("", self.frames)) or self.frames[0].function
        if "_call_impl" in inner[0].function:
            return "forward"
        named = [frame.function for frame in inner if not _WRAPPER.match(frame.function)]
        public = next((name for name in named if not name.startswith("_")), None)
        candidates = [name for name in on_line if name not in _NATIVE]
        # A decorator's wrapper hides the name of a function that it has yet to call.
        hidden = _WRAPPER.match(inner[0].function)
        if hidden and candidates and not set(named[:1]) & set(on_line):
            return candidates[0] if len(candidates) == 1 else public or candidates[0]
        return public or next(iter(named), inner[0].function)


def _stack(rank: RankSample) -> Stack:
    """Cuts the stack where the process began, since a forked rank still has its parent's frames."""
    if rank.raised_fatally and rank.failure:
        frames = rank.failure.frames
    else:
        ended = rank.ended_s is not None and not rank.exit_code
        frames = () if ended and not phases.in_collective(rank) else phases.acting(rank)[1]
    start = next((i for i, f in enumerate(frames) if f.file.endswith(_PROCESS_START)), len(frames))
    return frames[:start][::-1]


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file.rpartition("/")[2], frame.function  # its folder may differ between nodes


def _aligned(stacks: Sequence[Stack]) -> list[Stack] | None:
    """Cuts each stack at the first function that all have.

    A rank may be the parent of the others.
    """
    functions = [list(map(_function, stack)) for stack in stacks]
    shortest = min(functions, key=len)
    first = next((f for f in shortest if all(f in each for each in functions)), None)
    if first is None:
        return None
    return [stack[each.index(first) :] for stack, each in zip(stacks, functions, strict=True)]


def _turn(stack: Stack, depth: int) -> object:
    """Returns a rank's line in the frame at this depth, and the function that it called there."""
    if depth == len(stack) - 1 and stack[depth].file.endswith("/distributed_c10d.py"):
        return None  # to queue a collective and to wait for it are one call
    return stack[depth].line, *map(_function, stack[depth + 1 : depth + 2])


def find(ranks: Iterable[RankSample]) -> list[Side]:
    """Returns the sides, the smallest first.

    None at all if the stacks are alike, or share no frame.
    """
    alike: dict[object, list[RankSample]] = defaultdict(list)
    for rank in ranks:
        alike[phases.phase_key(rank)].append(rank)
    groups = [(stack, members) for members in alike.values() if (stack := _stack(members[0]))]
    stackless = (r for members in alike.values() if not _stack(members[0]) for r in members)
    ended = tuple(rank for rank in stackless if rank.ended_s is not None and not rank.exit_code)
    stacks = _aligned([stack for stack, _ in groups]) if groups else None
    if stacks is None:
        return []
    depths = range(min(map(len, stacks)))
    depth = next((d for d in depths if len({_turn(stack, d) for stack in stacks}) > 1), None)
    if ended:  # those ranks have returned from the script's outermost frame
        own = (d for d in depths if phases.is_users(stacks[0][d].file))
        depth = min(next(own, 0), len(depths) if depth is None else depth)
    if depth is None:
        return []
    turns: dict[object, Side] = {}
    for stack, (_, members) in zip(stacks, groups, strict=True):
        side = turns.get(_turn(stack, depth), Side((), stack[depth:]))
        turns[_turn(stack, depth)] = Side((*side.ranks, *members), side.frames)
    sides = [*turns.values(), *([Side(ended, ())] if ended else [])]
    return sorted(sides, key=lambda side: (len(side.ranks), min(side.numbers)))


def describe(sides: Sequence[Side]) -> str | None:
    """Says in which function the stacks part, and what each side has called from there."""
    common = next((side.frames[0] for side in sides if side.frames), None)
    if common is None:
        return None
    parts = [
        f"{are(side.numbers)} in `{text.shorten(side.call, 60)}` (line {side.frames[0].line})"
        if side.frames
        else f"{have(side.numbers)} finished"
        for side in sides[:MAX_SIDES_SHOWN]
    ]
    if rest := sides[MAX_SIDES_SHOWN:]:
        parts.append(f"others are at {text.count(len(rest), 'more place')}")
    file = common.file.rpartition("-packages/" if "-packages/" in common.file else "/")[2]
    at = file if common.function == "<module>" else f"`{common.function}` ({file})"
    return f"in {at}, {'; '.join(parts)}"


def deciding_frames(side: Side) -> list[Frame]:
    """Returns those whose loops and conditions may have sent the side its own way."""
    return [*side.frames[:1], *(frame for frame in side.frames[1:] if phases.is_users_line(frame))]
