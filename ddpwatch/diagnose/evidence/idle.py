"""Whether a job only waits for its user or for a request, which is no stall."""

from collections.abc import Sequence

from ddpwatch.diagnose.evidence import phases, waits
from ddpwatch.model import Phase, RankSample
from ddpwatch.model.nodes import NodeSummary
from ddpwatch.model.waits import Idle

# Reasons for a pause that is no event, since a kernel makes one after every cell.
PAUSES = {Idle.USER: "idle, waiting for its user", Idle.REQUEST: "idle, waiting for a request"}
# In these, ranks wait for the one that takes the requests to pass one on.
_PASSES_ON = ("broadcast", "scatter", "recv", "barrier", "monitored_barrier")
_TRAINING = ("/torch/nn/", "/torch/autograd/", "/torch/optim/", "/torch/distributed/fsdp/")


def of(rank: RankSample) -> Idle | None:
    """A server's thread that outlives a script which has trained, or failed, is a hang at exit."""
    thread = rank.training_thread
    over = rank.ended_s is not None and (rank.steps or rank.raised_fatally)
    return thread.idle if thread and not over else None


def follows(rank: RankSample) -> bool:
    """Says whether it has finished, or waits outside a step as a server's other ranks do."""
    frames = phases.acting(rank)[1]
    if rank.phase is Phase.EXIT:
        return not rank.raised_fatally
    if any(part in frame.file for frame in frames for part in _TRAINING):
        return False
    calls = [f.function for f in frames if f.file.endswith("/distributed_c10d.py")]
    if not calls and (rank.cuda or rank.phase is Phase.COLLECTIVE):
        # The call has returned, and the rank waits for its result.
        pending = (waits.pending(group)[:1] for group in rank.groups or ())
        calls = [waits.op_name(op) for ops in pending for op in ops]
    return bool(calls) and calls[-1].startswith(_PASSES_ON)


def pause(summaries: Sequence[NodeSummary]) -> str | None:
    """If some rank is idle, and all the others wait for it to pass work on."""
    live = [summary for summary in summaries if summary.live]
    kind = next((summary.idle for summary in live if summary.idle), None)
    return PAUSES[kind] if kind and all(summary.awaits_work for summary in live) else None
