"""Names a dataset that loops for ever and yields nothing. It changes no tier and no blame.

It proves nothing, since such a loop may also wait for data that is yet to come.
"""

import re
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose.evidence import phases
from ddpwatch.diagnose.evidence.blocks import ENDLESS
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs.mismatch_advice import Blocks
from ddpwatch.model import Cause, Frame, Phase, Tier, Verdict

_ADVICE = (
    "the loop finds nothing to yield. See whether this rank's or this worker's share of the data is"
    " empty, as with fewer shards than ranks times num_workers, or whether a filter drops every"
    " sample. Raise an error after a pass that has yielded nothing."
)


def _endless_loop(frame: Frame, blocks: Blocks) -> int | None:
    """Returns the line of a `while True` that the frame is in, or stands on."""
    if re.match(r"while (True|1) *:", frame.code or ""):
        return frame.line
    around = blocks.get(f"{frame.file}:{frame.line}", ())
    return next((block.line for block in around if block.loop and block.condition == ENDLESS), None)


def explain(verdict: Verdict, ranks: Ranks, blocks: Blocks) -> Verdict:
    if verdict.tier is not Tier.WORKING or verdict.cause is not Cause.HOLDOUT_WORKING:
        return verdict
    for rank in (ranks[number] for number in verdict.culprits):
        for frame in phases.in_dataset(rank) if rank.phase is Phase.LOADER else ():
            if line := _endless_loop(frame, blocks):
                where = " in a loader's worker" if phases.blocked_worker(rank) else ""
                summary = (
                    f"rank {rank.rank} has had no batch for {text.duration(verdict.stalled_s)}: its"
                    f" dataset runs an endless loop{where}"
                    f" ({frame.file.rpartition('/')[2]}:{line}), and yields none"
                )
                return replace(verdict, cause=Cause.LOADER_EMPTY, summary=summary, advice=_ADVICE)
    return verdict
