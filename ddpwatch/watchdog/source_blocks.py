"""Adds to a snapshot the loops and conditions at which the ranks' stacks part."""

import contextlib
from dataclasses import replace
from functools import cache

from ddpwatch.background import call_with_deadline
from ddpwatch.diagnose.evidence import blocks, stack_split
from ddpwatch.model import Block, Snapshot
from ddpwatch.report.incidents import excerpts

READ_TIMEOUT_S = 1.5
MAX_FRAMES = 64


def with_blocks(snapshot: Snapshot) -> Snapshot:
    """With those that can be read in time, since the script may be on a mount that is dead."""
    sides = stack_split.find(snapshot.ranks)
    frames = [frame for side in sides for frame in stack_split.deciding_frames(side)][:MAX_FRAMES]
    found: dict[str, tuple[Block, ...]] = {}
    pid = next((rank.pid for rank in snapshot.ranks if rank.alive), None)

    def read() -> None:
        parse = cache(blocks.parse)
        for frame in frames:
            with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                if lines := excerpts.source_of(frame, pid):
                    around = blocks.around(parse("\n".join(lines)), frame.line)
                    found[f"{frame.file}:{frame.line}"] = around

    if frames:
        call_with_deadline(read, READ_TIMEOUT_S, None)
    return replace(snapshot, blocks=dict(found))
