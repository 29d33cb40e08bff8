"""Finds that a job learns less than it seems to, from what its ranks say of data and weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ddpwatch import text
from ddpwatch.model import AlarmEvent, EventName, Frame, members_of, spans_of
from ddpwatch.model.waste import BatchDigest, SharedWaste, StillBecause, WasteReport

_SHARED_DATA = (
    "Give each rank its own data: pass sampler=DistributedSampler(dataset) to the DataLoader, split"
    " an IterableDataset by rank, or add the rank to the seed that draws the batches."
)
_SET_EPOCH = "Call sampler.set_epoch(epoch) before each epoch."
_SEED_ONCE = "Seed the generators once, before the first epoch, or add the epoch to the seed."
_STILL = {
    StillBecause.SCHEDULE: (
        "the scheduler has set the learning rate to 0. Make the schedule as long as the run. A"
        " scheduler that accelerate has prepared takes one step for each process."
    ),
    StillBecause.ZERO_RATE: "the learning rate is 0. Check where the script sets `lr`.",
    StillBecause.NO_GRADIENTS: (
        "none of the optimizer's parameters has a gradient at its step. Make the optimizer after"
        " the model has been replaced, copied, sharded or loaded with assign=True, and call"
        " zero_grad() before backward(), not after it."
    ),
    StillBecause.ZERO_GRADIENTS: (
        "every gradient is 0 at the optimizer's step. Call zero_grad() before backward(), not after"
        " it, and check that the loss depends on the weights."
    ),
    StillBecause.ROUNDED_AWAY: (
        "the weights have 16 bits, and each update is too small to change them. Keep them in"
        " float32 and use autocast, or raise the learning rate."
    ),
}


def share(reports: Mapping[int, WasteReport]) -> tuple[SharedWaste, ...]:
    """Takes one node's reports by rank, and keeps each different one once."""
    found: dict[WasteReport, list[int]] = defaultdict(list)
    for rank, report in sorted(reports.items()):
        found[report].append(rank)
    return tuple(SharedWaste(spans_of(ranks), report) for report, ranks in found.items())


def _alarm(
    name: EventName, finding: str, fix: str, ranks: list[int], step: int, frame: Frame | None
) -> AlarmEvent:
    at = f" ({frame.file.rpartition('/')[2]}:{frame.line})" if frame else ""
    fields = {"step": step, "ranks": sorted(ranks)}
    place = {"file": frame and frame.file, "line": frame and frame.line}
    return AlarmEvent(name, f"{finding}{at}{fix}", fields | place)


def shared_data(reports: Sequence[SharedWaste]) -> AlarmEvent | None:
    """All of a data-parallel group must be alike: a part of it may share batches by design."""
    alike: dict[object, tuple[BatchDigest, list[int]]] = {}
    for each in reports:
        if batches := each.report.batches:
            key = batches.members, batches.digest
            alike.setdefault(key, (batches, []))[1].extend(members_of(each.ranks))
    for batches, ranks in alike.values():
        if len(ranks) > 1 and len(ranks) >= len(members_of(batches.members)):
            finding = (
                f"{text.name_ranks(ranks)} train on the same batches, so these {len(ranks)} ranks"
                " do the work of one"
            )
            name = EventName.RANKS_SHARE_DATA
            return _alarm(name, finding, f". {_SHARED_DATA}", ranks, batches.step, batches.frame)
    return None


def repeated_order(reports: Sequence[SharedWaste]) -> AlarmEvent | None:
    found = [(each.report.repeated, each.ranks) for each in reports if each.report.repeated]
    if not found:
        return None
    first = found[0][0]
    ranks = [rank for _, spans in found for rank in members_of(spans)]
    finding = f"a loader that should shuffle has given the same order in {first.epochs} epochs"
    fix = _SET_EPOCH if first.distributed else _SEED_ONCE
    return _alarm(
        EventName.EPOCHS_REPEAT_ORDER, finding, f". {fix}", ranks, first.step, first.frame
    )


def still_weights(reports: Sequence[SharedWaste]) -> AlarmEvent | None:
    """No rank may learn: one stage of a pipeline can be frozen by design."""
    found = [each.report.still for each in reports if each.report.still]
    if not found or len(found) < len(reports):
        return None
    last = max(found, key=lambda still: still.step)
    ranks = [rank for each in reports for rank in members_of(each.ranks)]
    finding = f"no weight has changed since step {last.step}, though the optimizer takes steps"
    name = EventName.WEIGHTS_UNCHANGED
    return _alarm(name, finding, f": {_STILL[last.cause]}", ranks, last.step, last.frame)
