"""Adds to a snapshot the ranks' first difference, and the source around their calls."""

import contextlib
from dataclasses import replace
from functools import cache

from ddpwatch.background import call_with_deadline
from ddpwatch.diagnose.evidence import blocks, first_difference, phases, stack_split
from ddpwatch.model import Block, Frame, Snapshot
from ddpwatch.report.incidents import excerpts

READ_TIMEOUT_S = 1.5
MAX_FRAMES = 64


def without_histories(snapshot: Snapshot) -> Snapshot:
    """They are large, and an incident keeps only the first difference between them."""
    ranks = (replace(rank, history=None) if rank.history else rank for rank in snapshot.ranks)
    return replace(snapshot, ranks=tuple(ranks))


def with_causes(snapshot: Snapshot) -> Snapshot:
    difference = first_difference.find(snapshot.ranks)
    snapshot = replace(without_histories(snapshot), difference=difference)
    sides = stack_split.find(snapshot.ranks)
    if difference:
        sides += stack_split.find(first_difference.ranks_then(difference, snapshot.ranks))
    frames = [frame for side in sides for frame in stack_split.deciding_frames(side)]
    frames += [frame for rank in snapshot.ranks[:8] for frame in phases.in_dataset(rank)]
    pid = next((rank.pid for rank in snapshot.ranks if rank.alive), None)
    return replace(snapshot, blocks=_blocks_around(frames[:MAX_FRAMES], pid))


def _blocks_around(frames: list[Frame], pid: int | None) -> dict[str, tuple[Block, ...]]:
    """Returns those that can be read in time, since the script may be on a mount that is dead."""
    found: dict[str, tuple[Block, ...]] = {}

    def read() -> None:
        parse = cache(blocks.parse)
        for frame in frames:
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                if lines := excerpts.source_of(frame, pid):
                    around = blocks.around(parse("\n".join(lines)), frame.line)
                    found[f"{frame.file}:{frame.line}"] = around

    if frames:
        call_with_deadline(read, READ_TIMEOUT_S, None)
    return dict(found)
