"""Proofs that a job can never finish."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from ddpwatch import text
from ddpwatch.diagnose import verdicts
from ddpwatch.diagnose.evidence import phases, waits, work
from ddpwatch.diagnose.evidence.waits import Ranks, Wait
from ddpwatch.diagnose.hangs.advice import OTHER_CALLS, OTHER_GROUPS, Advice
from ddpwatch.diagnose.verdicts import (
    ONE_CALL_MORE,
    are,
    have,
    headline,
    left_early,
    minority,
    ordered,
    place,
)
from ddpwatch.model import Cause, Group, Op, Phase, RankSample, Tier, Verdict, members_of

_NEED_EQUAL_SIZES = {"all_reduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base"}
# Different calls that make the same transfers, and so match each other.
_ALIASES = {
    "all_gather_base": "all_gather",
    "reduce_scatter_base": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}
_LEFT_EARLY_ADVICE = (
    "finished early, with fewer collectives than the others. If it returns, breaks or exits before"
    " the end, have all ranks decide that together."
)
_EXCEPTION_ADVICE = (
    "the exception is the cause; the hang only hides it. Fix it, and keep collectives out of"
    " `finally` and `except` blocks."
)


def _deadlock(
    cause: Cause, summary: str, advice: str, culprits: Iterable[int], suspects: Iterable[int] = ()
) -> Verdict:
    return Verdict(
        Tier.DEADLOCK, cause, ordered(culprits), ordered(suspects), summary=summary, advice=advice
    )


def _blame(
    ranks: Ranks,
    sides: Sequence[Collection[int]],
    undecided: Collection[int],
    cause: Cause,
    summary: str,
    advice: str,
) -> Verdict:
    involved = {rank for side in sides for rank in side}
    if culprits := verdicts.ranks_that_raised(ranks, sides):
        failure = phases.failure_of(ranks[min(culprits)])
        assert failure
        summary = f"{text.name_ranks(culprits)} raised {headline(failure)}, and then {summary}"
        verdict = _deadlock(Cause.HIDDEN_EXCEPTION, summary, _EXCEPTION_ADVICE, culprits)
        return replace(verdict, exception=failure)
    culprits = minority(sides, len(undecided))
    suspects = [] if culprits else [*involved, *(n for n in undecided if n in ranks)]
    return _deadlock(cause, summary, advice, culprits, suspects)


def _describe(op: Op, sized: bool) -> str:
    name = waits.op_name(op)
    return f"{name} of {text.count(op.numel or 0, 'element')}" if sized else name


@dataclass(frozen=True, slots=True)
class Mismatch:
    """Different operations at one sequence number of one group."""

    group: Group
    seq: int
    sides: dict[str, list[int]]  # the ranks, by a description of their operation
    in_size: bool  # the operations differ only in their number of elements
    undecided: list[int]  # members that have issued nothing there


def _sides(ops: dict[int, Op], complete: bool, cuda: bool) -> tuple[dict[str, list[int]], bool]:
    names = {op.name for op in ops.values()}
    kinds = {waits.op_name(op) for op in ops.values()}
    if len(names) > 1 and len({_ALIASES.get(kind, kind) for kind in kinds}) == 1:
        return {}, False
    # On NCCL a barrier is an all-reduce of one number, and does match one.
    one_number = all(op.numel == 1 or op.name == "barrier" for op in ops.values())
    if kinds == {"barrier", "all_reduce"} and one_number and (cuda or "barrier" not in names):
        return {}, False
    comparable = complete and len({op.dtype for op in ops.values()}) == 1
    sized = len(names) == 1 and comparable and kinds <= _NEED_EQUAL_SIZES
    sides = defaultdict(list)
    for rank, op in ops.items():
        sides[_describe(op, sized)].append(rank)
    return sides, sized


def _mismatch_advice(ranks: Ranks, found: Mismatch) -> str:
    """Holds until the ranks' stacks and their source have been looked at."""
    broadcasting = found.sides.get("broadcast", [])
    innermost = (frame for rank in broadcasting for frame in phases.acting(ranks[rank])[1][:1])
    if any(frame.file.endswith("/nn/parallel/distributed.py") for frame in innermost):
        return Advice.WRAPPER.says(who=f"only {are(broadcasting)}", condition="")
    if found.in_size and len({place(phases.where(rank)) for rank in ranks.values()}) == 1:
        return Advice.SIZES.says()
    return Advice.DIFFERENT_CALLS.says(sides="the ranks made different calls")


def _comparable(op: Op) -> bool:
    return not op.p2p and "coalesced" not in op.name


def _numbered_alike(groups: Collection[Group], seq: int) -> bool:
    """Says whether `seq` means the same call on every rank.

    torch's hook has one counter for all of a group's backends, which ranks may use in any order.
    """
    before = {
        max((op.seq for op in group.ops or () if op.seq < seq and not op.p2p), default=None)
        for group in groups
    }
    return len(before - {None}) <= 1


def find_mismatch(ranks: Ranks) -> Mismatch | None:
    lists: dict[object, dict[int, Group]] = defaultdict(dict)
    unfinished: dict[tuple[object, int], Group] = {}
    for rank in ranks.values():
        for group in rank.groups or ():
            key: object = waits.identity(group), group.backend
            lists[key][rank.rank] = group
            for op in filter(_comparable, () if group.foreign else waits.pending(group)):
                unfinished[key, op.seq] = group
    for (key, seq), group in sorted(unfinished.items(), key=lambda i: (i[0][1], i[1].name)):
        reused = any(own.reused for own in lists[key].values())
        ops = {
            number: op
            for number, own in lists[key].items()
            for op in own.ops or ()
            if op.seq == seq and _comparable(op) and not (op.done and reused)
        }
        members = members_of(group.spans)
        sides, in_size = _sides(ops, len(ops) == len(members), any(ranks[n].cuda for n in ops))
        if len(sides) > 1 and _numbered_alike([lists[key][n] for n in ops], seq):
            return Mismatch(group, seq, sides, in_size, [n for n in members if n not in ops])
    return None


def mismatch(ranks: Ranks) -> Verdict | None:
    found = find_mismatch(ranks)
    if found is None:
        return None
    first, *others = [
        f"{text.name_ranks(side)} called {kind}"
        for kind, side in sorted(found.sides.items(), key=lambda item: (len(item[1]), item[0]))
    ]
    at = f"collective {found.seq}, {waits.group_label(found.group)}"
    summary = f"{first} while {' and '.join(others[:3])} ({at})"
    sides = list(found.sides.values())
    advice = _mismatch_advice(ranks, found)
    return _blame(ranks, sides, found.undecided, Cause.COLLECTIVE_MISMATCH, summary, advice)


def _cycle_advice(ranks: Ranks, cycle: Sequence[Wait]) -> str:
    operations = {wait.operation for wait in cycle}
    if operations <= {"send", "recv"}:
        return Advice.TRANSFER_ORDER.says()
    if "new_group" in operations:
        return Advice.NEW_GROUP.says()
    if len({wait.collective[0] for wait in cycle if wait.collective}) < 2:
        return Advice.DIFFERENT_CALLS.says(sides=OTHER_CALLS)
    # Libraries such as DeepSpeed make groups of their own, for which the script has no argument.
    on_subgroups = (ranks[n] for wait in cycle if wait.on_subgroup for n in wait.waiters)
    if any(map(phases.calls_c10d_itself, on_subgroups)):
        return Advice.OTHER_GROUP.says()
    return Advice.DIFFERENT_CALLS.says(sides=OTHER_GROUPS)


def cycle(ranks: Ranks, found: list[Wait], deadlocked: set[int]) -> Verdict | None:
    inside = [wait for wait in found if wait.waiters & deadlocked]
    certain = all(wait.certain for wait in inside)
    if not (deadlocked and certain and all(work.blocked(ranks[r]) for r in deadlocked)):
        return None
    by_waits: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in deadlocked:
        by_waits[tuple(i for i, wait in enumerate(inside) if rank in wait.waiters)].append(rank)
    inside.sort(key=lambda wait: (len(wait.waiters), min(wait.waiters)))
    parts = [
        f"{text.name_ranks(wait.waiters & deadlocked)} in"
        f" {wait.operation}{f' ({wait.detail})' if wait.detail else ''} for"
        f" {text.name_ranks(wait.holdouts)}"
        for wait in inside[:3]
    ]
    summary = "ranks wait for each other: " + "; ".join(parts) + ("; …" if len(inside) > 3 else "")
    advice = _cycle_advice(ranks, inside)
    sides = list(by_waits.values())
    # With three sides or more, a small side may itself be held up by another, so none is blamed.
    undecided = deadlocked if len(sides) > 2 else ()
    return _blame(ranks, sides, undecided, Cause.WAIT_CYCLE, summary, advice)


def _has_finished(rank: RankSample) -> bool:
    """Returns True if the rank will issue no more operations.

    A busy exit handler or thread still might.
    """
    if rank.ended_s is None:
        return False
    if not rank.alive:
        return True
    joining = phases.joins_at_exit(phases.acting(rank)[1])
    # A rank that is only slow to exit will soon show as a crash, whose verdict says more.
    if rank.raised_fatally and (joining or rank.ended_s >= 20):
        return True
    return rank.quiet_s >= 2


def departed(ranks: Ranks, found: list[Wait]) -> Verdict | None:
    """Returns the proof of a wait for a holdout that has exited, or whose script has ended."""
    for wait in found:
        gone = {rank for rank in wait.holdouts if _has_finished(ranks[rank])}
        everyone = gone == wait.holdouts or wait.operation != "recv"
        finalizing = all(not ranks[rank].fresh for rank in gone) and gone == wait.holdouts
        if not gone or not everyone or not wait.recorded or not (wait.certain or finalizing):
            continue
        if not any(work.blocked(ranks[r]) and ranks[r].ended_s is None for r in wait.waiters):
            continue
        still_wait = "still waits" if len(wait.waiters) == 1 else "still wait"
        tail = f"while {text.name_ranks(wait.waiters)} {still_wait} in {wait.operation}"
        failed = {rank for rank in gone if ranks[rank].failure}
        if failed and (failure := ranks[min(failed)].failure):
            lingers = (
                ", and a thread or an exit handler keeps it alive,"
                if ranks[min(failed)].alive
                else ""
            )
            summary = f"{text.name_ranks(failed)} raised {headline(failure)}{lingers} {tail}"
            advice = (
                "the exception is the cause; the hang only hides it. Fix it, and make background"
                " threads daemons."
            )
            verdict = _deadlock(Cause.HIDDEN_EXCEPTION, summary, advice, failed)
            return replace(verdict, exception=failure)
        exiting = all(ranks[rank].alive and ranks[rank].phase is Phase.EXIT for rank in gone)
        summary = f"{have(gone)} {'reached the end of the script' if exiting else 'exited'} {tail}"
        waiters = waits.all_waiters(found) - gone
        crashed = any(ranks[n].exit_code for n in gone)
        if not crashed and not left_early([ranks[n] for n in gone], [ranks[n] for n in waiters]):
            return _deadlock(Cause.HOLDOUT_ENDED, summary, ONE_CALL_MORE, (), gone | waiters)
        return _deadlock(
            Cause.HOLDOUT_ENDED, summary, f"{text.name_ranks(gone)} {_LEFT_EARLY_ADVICE}", gone
        )
    return None
