"""What to tell a user whose ranks are out of step. docs/advice.md prints this table.

A piece of advice is given only when its condition has been seen. The rules that look for the
conditions are in mismatch_advice.py and deadlocks.py.
"""

from enum import Enum

# In place of the sides, until they are known.
OTHER_CALLS = "the ranks wait in different calls"
OTHER_GROUPS = "the ranks wait in different groups"


class Advice(Enum):
    """Each member is its condition and its text. `{who}` reads like "only rank 0 is"."""

    LOG_SYNC = (
        "One side is in Lightning's logger connector.",
        "{who} in a `self.log(..., sync_dist=True)` that the others did not make. Log it on every"
        " rank, or pass rank_zero_only=True in place of sync_dist. If all ranks do log it, give"
        " them the same number of batches.",
    )
    METRIC = (
        "One side is in torchmetrics.",
        "{who} in a metric's `compute`, which syncs with every rank. Call compute() on all ranks"
        " and print on one, or make the metric with sync_on_compute=False.",
    )
    GATHERS = (
        "One side is in a library's evaluation, or in one of accelerate's gathers.",
        "{who} in `{call}`, which gathers from every rank. Run it on all ranks, and use the result"
        " on one.",
    )
    LIBRARY_SAVE = (
        "One side is in a library's `save_checkpoint`, `save_state` or `save_model`.",
        "{who} in `{call}`, which makes collective calls of its own. Call it on every rank: the"
        " library decides which of them write.",
    )
    SHARDED = (
        "One side is in the code of FSDP, DTensor or DeepSpeed, under a condition or to gather"
        " weights.",
        "{who} in `{call}` on a sharded model, which needs every rank's shard. Run it on all ranks,"
        " and save or print the result on one.",
    )
    SKIPPED_LAYER = (
        "The sides gather the weights of different sharded layers, from one forward pass.",
        "the ranks run different layers of a sharded model: {sides}. Every rank must run the"
        " forward of every sharded module, in one order. Give the skipped one a dummy input, and"
        " add its output times zero.",
    )
    PIPELINE = (
        "One side is in a pipeline's schedule, under a condition.",
        "{who} in the schedule's `{call}`{condition}, which sends to and receives from the other"
        " stages. Call it on every stage, and use the result on the last.",
    )
    BARRIER = (
        "One side is in a barrier, under a condition that the others are not under.",
        "{who} in {call}{condition}. Every rank must reach it: move it out of the branch.",
    )
    WRAPPER = (
        "One side is in DDP's own `forward`, under a condition or in a broadcast that no other"
        " side makes.",
        "{who} in the DDP wrapper's forward{condition}, and that broadcasts buffers. Evaluate with"
        " model.module, or on every rank.",
    )
    IN_BRANCH = (
        "One side makes any other collective, under a condition that the others are not under.",
        "{who} in `{call}`{condition}, and that needs every rank. Call it on all ranks, and use the"
        " result on one.",
    )
    LEFT_LOOP = (
        "One side trains in a loop, and the others are past that loop or have taken fewer steps.",
        "{others} left the loop early: they had fewer batches, or skipped a step. Give every rank"
        " the same number of batches, or wrap the loop in DDP's join(). If a step may be skipped,"
        " all-reduce that decision.",
    )
    LEFT_SHARDED_LOOP = (
        "The same holds for a sharded model, which has no `join()`.",
        "{others} left the loop early, after fewer batches. Give every rank the same number of"
        " them.",
    )
    LOOPS_LONGER = (
        "One side makes a collective in a loop that does not train, and the others are past it.",
        "{who} still in the loop around `{call}`: the ranks have different numbers of batches. Give"
        " each the same number, or move the collective after the loop.",
    )
    EPOCH_OVER = (
        "One side is in a trainer's code for the end of an epoch, and another trains.",
        "{who} past the end of the epoch, in `{call}`, while others still train: the ranks have"
        " uneven batches. Give every rank the same number, as a DistributedSampler does.",
    )
    BACKGROUND = (
        "At the first difference, the sides made their calls on different threads.",
        "a background thread uses the same process group as the training thread, so their calls"
        " come in another order on each rank: {sides}. Give that thread a group of its own, from"
        " dist.new_group(); dcp.async_save takes one as process_group=.",
    )
    COMPILES = (
        "Only one side made its call from inside the compiler.",
        "{who} compiling, and has made a collective while doing so. Have all ranks compile at the"
        " same step, by giving them inputs of one shape or marking the size as dynamic."
        " TORCH_LOGS=recompiles says why a rank compiles again.",
    )
    SIZES = (
        "The ranks made one call from one line, with tensors of different sizes.",
        "the ranks passed tensors of different sizes to this call. Give it one shape and type on"
        " every rank, by padding if need be.",
    )
    TRANSFER_ORDER = (
        "Every wait of a cycle is a send or a receive.",
        "the sends and receives are out of order. Let one side send first, check the tags, or use"
        " batch_isend_irecv.",
    )
    NEW_GROUP = (
        "A rank waits in `new_group`, and the ranks have not made the same calls of it.",
        "not every rank has called new_group, with the same ranks and in the same order. All ranks"
        " must make every call of it, whether they are members or not.",
    )
    OTHER_GROUP = (
        "The waits of a cycle are collectives of different groups, and the script itself has made"
        " one on a subgroup.",
        "the ranks wait in different groups, or use their groups in different orders. Check each"
        " `group=` argument.",
    )
    DIFFERENT_CALLS = (
        "None of the above holds.",
        "{sides}. Every rank of a group must make the same calls, in the same order.",
    )

    def __init__(self, condition: str, text: str) -> None:
        self.condition = condition
        self._text = text

    def says(self, **blanks: str) -> str:
        return self._text.format(**blanks)
