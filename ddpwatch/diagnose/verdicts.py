"""Building blocks of verdicts: wording, blame, durations and source lines."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose import errors
from ddpwatch.diagnose.evidence import phases, work
from ddpwatch.diagnose.evidence.waits import Ranks, Wait, all_waiters
from ddpwatch.model import Failure, Phase, RankSample, Site, State, Tier, Verdict, Where

MAX_CALLERS = 3


def ordered(ranks: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set(ranks)))


def are(ranks: Collection[int]) -> str:
    return f"{text.name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'}"


def have(ranks: Collection[int]) -> str:
    return f"{text.name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'}"


def has_failed(rank: RankSample) -> bool:
    """An exception that was caught, as by an exit handler, is no failure."""
    return bool(rank.exit_code) or rank.raised_fatally


def headline(failure: Failure) -> str:
    """Returns the exception in one line. Of a relayed traceback, that is the last."""
    lines = [line.strip() for line in failure.message.splitlines() if line.strip()]
    line = lines[-1] if "Traceback (most recent" in failure.message else next(iter(lines), "")
    return text.shorten(f"{failure.type}: {line}" if line else failure.type, 240)


def minority(sides: Sequence[Collection[int]], undecided: int = 0) -> set[int]:
    """All but the largest side; nobody if another is as large, or `undecided` could make it so."""
    by_size = sorted(sides, key=len, reverse=True)
    if len(by_size) < 2 or len(by_size[0]) <= len(by_size[1]) + undecided:
        return set()
    return {rank for side in by_size[1:] for rank in side}


def ranks_that_raised(ranks: Ranks, sides: Sequence[Collection[int]]) -> set[int]:
    """Returns the ranks of each side on which all have an exception, which may explain the split.

    Empty if that is true of every side. A lost connection or a timeout does not count.
    """

    def raised(rank: int) -> bool:
        failure = phases.failure_of(ranks[rank])
        kind = failure and errors.kind_of(failure)
        return failure is not None and not (kind and kind.symptom)

    guilty = [side for side in sides if all(map(raised, side))]
    return {rank for side in guilty for rank in side} if len(guilty) < len(sides) else set()


ONE_CALL_MORE = (
    "some ranks made a call that the others ended without. Every rank must make the same calls: see"
    " whether this one is under a condition, or whether the others return early."
)


def left_early(finished: Sequence[RankSample], waiters: Sequence[RankSample]) -> bool:
    """Says whether the finished ranks stopped short.

    If not, the waiting ranks may be in an extra call.
    """
    steps = min(rank.steps or 0 for rank in finished)
    wheres = (phases.where(rank, at_raise=True) for rank in waiters)
    return (
        len(finished) < len(waiters)
        or any(rank.in_loop or (rank.steps or 0) > steps for rank in waiters)
        or any(where and where.phase in (Phase.FORWARD, Phase.BACKWARD) for where in wheres)
    )


def place(where: Where | None) -> tuple[str, int] | None:
    return (where.file, where.line) if where else None


def _stalled_s(rank: RankSample) -> float:
    # Collectives on a side thread don't excuse a training thread that stands still.
    still_s = min(rank.still_s or 0, rank.quiet_s) if work.stands_still(rank) else 0
    return max(rank.idle_s, still_s)


def _quiet_s(rank: RankSample, verdict: Verdict) -> float:
    if verdict.tier is not Tier.STUCK:
        return rank.quiet_s
    # A rank that slept for an hour and has just come to backward has not been stuck for an hour.
    joined_s = rank.waiting_s if rank.waiting_s is not None else rank.quiet_s
    return min(rank.quiet_s, rank.phase_s, joined_s)


def with_clocks(
    verdict: Verdict, ranks: Ranks, waits: Sequence[Wait], watched: Collection[int]
) -> Verdict:
    """Add who waits and for how long. `watched` are the ranks whose next move ends the stall."""
    named = {*verdict.culprits}
    waiters = all_waiters(waits)
    stalls = [_stalled_s(ranks[rank]) for rank in watched]
    if waiters:
        stalls.append(max(max(ranks[rank].idle_s, ranks[rank].waiting_s or 0) for rank in waiters))
    # A rank that has exited is never seen to be quiet, so the ranks that are left stand for it.
    left = [number for number, rank in ranks.items() if rank.state is not State.EXITED]
    quiet = watched if set(watched) <= set(left) else left
    timed = [wait for wait in waits if wait.timeout_left_s is not None]
    first = min(timed, key=lambda wait: wait.timeout_left_s or 0, default=None)
    return replace(
        verdict,
        waiting=ordered(waiters - named),
        stalled_s=min(stalls, default=0.0),
        quiet_s=min((_quiet_s(ranks[rank], verdict) for rank in quiet), default=0.0),
        timeout_s=first.timeout_s if first else None,
        timeout_left_s=first.timeout_left_s if first else None,
    )


def _site(ranks: Sequence[RankSample], where: Where | None, waiting: bool, raised: bool) -> Site:
    stack = () if waiting else phases.shown_stack(ranks[0], at_raise=raised)
    callers = [frame for frame in stack if phases.is_users_line(frame)][1:]
    return Site(tuple(rank.rank for rank in ranks), waiting, where, tuple(callers[:MAX_CALLERS]))


def with_sites(verdict: Verdict, ranks: Ranks) -> Verdict:
    named = dict.fromkeys(ordered([*verdict.culprits, *verdict.suspects]))
    raised = verdict.exception is not None
    found = {rank: phases.where(ranks[rank], at_raise=raised) for rank in named}
    alike: dict[object, Where | None] = {}
    for rank in (rank for rank in verdict.waiting if rank not in named):
        phase_key = phases.phase_key(ranks[rank])
        if phase_key not in alike:
            alike[phase_key] = phases.where(ranks[rank])
        found[rank] = alike[phase_key]  # it names the first such rank, as a site does
    sites: dict[tuple[bool, tuple[str, int] | None], list[RankSample]] = defaultdict(list)
    for rank, where in found.items():
        sites[rank not in named, place(where)].append(ranks[rank])
    running = {n: rank for n, rank in ranks.items() if rank.alive and rank.ended_s is None}
    unseen = [n for n, r in running.items() if not any(t.frames and not t.stale for t in r.threads)]
    return replace(
        verdict,
        where=tuple(where for rank in named if (where := found[rank])),
        sites=tuple(
            _site(there, found[there[0].rank], key[0], raised) for key, there in sites.items()
        ),
        unseen=verdict.unseen
        or (f"no stack could be read from {text.name_ranks(unseen)}" if unseen else None),
    )
