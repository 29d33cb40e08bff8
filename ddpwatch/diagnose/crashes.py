"""The verdict on a job that failed: the rank that failed first, not its victims."""

import signal
from collections import defaultdict
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose import errors, gpu_health, phases, waits
from ddpwatch.diagnose.verdicts import ONE_CALL_MORE, headline, left_early, minority, ordered, place
from ddpwatch.diagnose.waits import Ranks
from ddpwatch.model import Cause, Phase, RankSample, Retry, Snapshot, State, Tier, Verdict

TOGETHER_S = 0.5  # failures this close together have no order that means anything


def _kind(rank: RankSample) -> errors.ErrorPattern | None:
    return errors.kind_of(rank.failure) if rank.failure else None


def _signal(rank: RankSample) -> int | None:
    code = rank.exit_code or 0
    # A shell wrapper reports its child's signal as 128 + N.
    return -code if code < 0 else code - 128 if 128 < code < 160 and not rank.failure else None


def _has_failed(rank: RankSample) -> bool:
    vanished = rank.state is State.EXITED and rank.exit_code is None
    return bool(rank.exit_code) or vanished or rank.raised_fatally


def _aborted_in_wait(rank: RankSample) -> bool:
    """Aborted by a thread of gloo's or NCCL's, which is how they report a peer's doing."""
    own = any(thread.name == "current thread" for thread in rank.threads)
    return (
        _signal(rank) == signal.SIGABRT
        and rank.distributed
        and rank.training_thread is not None
        and not own
        and not rank.failure
    )


def _is_symptom(rank: RankSample) -> bool:
    kind = _kind(rank)
    return (kind is not None and kind.symptom) or _aborted_in_wait(rank)


def only_victims(ranks: Ranks) -> bool:
    """Whether every rank that failed did so for want of a peer."""
    failed = [rank for rank in ranks.values() if _has_failed(rank)]
    # A launcher ends a victim's siblings with SIGTERM.
    return any(map(_is_symptom, failed)) and all(_is_symptom(r) or _tidied(r) for r in failed)


def _tidied(rank: RankSample) -> bool:
    """SIGTERM and a death of unknown cause may be a launcher's tidying up after a failure."""
    unexplained = not rank.failure and not rank.oom_killed
    return unexplained and (rank.exit_code is None or _signal(rank) == signal.SIGTERM)


def _how(rank: RankSample) -> tuple[Cause, str, str, Retry]:
    """Cause, what happened, advice, and whether a restart can help."""
    failure, number = rank.failure, _signal(rank)
    if failure and (failure.fatal or not number):
        happened = f"raised {headline(failure)}"
        if failure.type == "SystemExit":
            happened = f"called sys.exit({text.shorten(failure.message, 200)})"
        if kind := _kind(rank):
            return kind.cause, happened, kind.advice, kind.retry
        return (
            Cause.EXCEPTION,
            happened,
            "an error in the script or its data, at the line shown.",
            Retry.MAYBE,
        )
    if rank.oom_killed:
        advice = (
            "the host, or the job's cgroup, ran out of memory. Use fewer loader workers, or ask for"
            " more."
        )
        return (
            Cause.OOM_KILLED,
            "was killed by SIGKILL, from the kernel's OOM killer",
            advice,
            Retry.MAYBE,
        )
    if number:
        name = next((s.name for s in signal.Signals if s == number), f"signal {number}")
        advice = "a fault in native code: an extension, a library or a driver."
        if number == signal.SIGKILL:
            advice = "the OOM killer (see dmesg), a scheduler's limit, or somebody's kill -9."
        elif number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            advice = "something other than ddpwatch signalled it."
        return Cause.SIGNAL, f"was killed by {name}", advice, Retry.MAYBE
    if rank.exit_code:
        return (
            Cause.EXIT_CODE,
            f"exited with code {rank.exit_code}",
            "see its own output above.",
            Retry.MAYBE,
        )
    return (
        Cause.VANISHED,
        "died with no Python exception",
        "a signal such as SIGKILL, or os._exit. See dmesg.",
        Retry.MAYBE,
    )


def _was_killed(rank: RankSample) -> bool:
    return not rank.failure and _signal(rank) not in (None, signal.SIGTERM, signal.SIGABRT)


def _blame(first: list[RankSample]) -> Verdict:
    # A death is noticed later than the error that it causes in a peer, and no error kills a peer.
    first = sorted(first, key=lambda r: (-(r.ended_s or 0) - TOGETHER_S * _was_killed(r), r.rank))
    cause, happened, advice, retry = _how(first[0])
    together = [r for r in first if (first[0].ended_s or 0) - (r.ended_s or 0) <= TOGETHER_S]
    alike = [
        r.rank
        for r in together
        if _how(r)[0] == cause
        and place(phases.where(r, at_raise=True)) == place(phases.where(first[0], at_raise=True))
    ]
    verdict = Verdict(
        Tier.CRASH,
        cause,
        ordered(alike),
        summary=f"{text.name_ranks(alike)} {happened}",
        advice=advice,
        exception=first[0].failure,
        retry=retry,
    )
    # A launcher ends the others as soon as one dies, and without exit codes they look the same.
    return (
        replace(verdict, culprits=(), suspects=verdict.culprits)
        if cause == Cause.VANISHED and len(alike) > 1
        else verdict
    )


def _mismatched(ranks: Ranks, failed: list[RankSample]) -> Verdict | None:
    """gloo aborts whichever rank receives too much, so the places decide, not who died."""
    sides = defaultdict(list)
    for rank in ranks.values():
        where = phases.where(rank, at_raise=True)
        if where and where.phase in (Phase.COLLECTIVE, Phase.BACKWARD):
            sides[place(where)].append(rank.rank)
    if len(sides) < 2:
        return None
    involved = [rank for side in sides.values() for rank in side]
    culprits = minority(list(sides.values()), len(ranks) - len(involved))
    summary = (
        f"{text.name_ranks([r.rank for r in failed])} {_how(failed[0])[1]} while ranks were in"
        " different collective calls"
    )
    advice = (
        "the calls' sizes don't match. Look for a collective under a condition on the rank or the"
        " data."
    )
    return Verdict(
        Tier.CRASH,
        Cause.COLLECTIVE_MISMATCH,
        ordered(culprits),
        () if culprits else ordered(involved),
        summary=summary,
        advice=advice,
        retry=Retry.NO,
    )


def _only_symptoms(ranks: Ranks, failed: list[RankSample]) -> Verdict:
    victims = ordered(rank.rank for rank in failed)
    others = [ranks[number] for number in sorted(waits.peers_of(ranks, failed) - set(victims))]
    timed_out = _timed_out(failed)
    if hidden := [
        rank
        for rank in others
        if phases.failure_of(rank) and not _is_symptom(rank) and not timed_out
    ]:
        return _blame(hidden)
    left = [rank.rank for rank in others if rank.phase is Phase.EXIT and not rank.failure]
    if left:
        summary = (
            f"{text.name_ranks(left)} finished while {text.name_ranks(victims)} still needed it,"
            " and so failed"
        )
        advice = (
            f"{text.name_ranks(left)} left the loop early: uneven batches or a skipped step. See"
            " DDP's join()."
        )
        waiters = [rank for rank in (*failed, *others) if rank.rank not in left]
        sure = left_early([ranks[number] for number in left], waiters)
        return Verdict(
            Tier.CRASH,
            Cause.HOLDOUT_ENDED,
            ordered(left if sure else ()),
            ordered(() if sure else [*left, *(rank.rank for rank in waiters)]),
            summary=summary,
            advice=advice if sure else ONE_CALL_MORE,
            retry=Retry.NO,
        )
    direct = [r for r in failed if _aborted_in_wait(r) or _how(r)[0] == Cause.COLLECTIVE_MISMATCH]
    if direct and (verdict := _mismatched(ranks, direct)):
        return verdict
    # What is left is a timeout or a lost connection. Whoever was not waiting is the holdout.
    away = [
        r.rank
        for r in others
        if r.alive
        and r.waiting_s is None
        and r.call is None
        and r.phase is not Phase.COLLECTIVE
        and not _is_symptom(r)
    ]
    first = max(failed, key=lambda rank: rank.ended_s or 0)
    cause, happened, advice, retry = _how(first)
    summary = f"rank {first.rank} {happened}"
    if away and timed_out:
        summary = f"{text.name_ranks(away)} kept the others waiting until {summary}"
        return Verdict(
            Tier.CRASH, cause, ordered(away), summary=summary, advice=advice, retry=retry
        )
    suspects = ordered([*away, *(rank.rank for rank in direct)])
    return Verdict(
        Tier.CRASH, cause, suspects=suspects, summary=summary, advice=advice, retry=retry
    )


def _timed_out(failed: list[RankSample]) -> bool:
    return any(_how(rank)[0] == Cause.COLLECTIVE_TIMEOUT for rank in failed)


def diagnose(ranks: Ranks, snapshot: Snapshot) -> Verdict:
    failed = [rank for rank in ranks.values() if _has_failed(rank)]
    tidied = [rank for rank in failed if _tidied(rank)]
    symptoms = [rank for rank in failed if _is_symptom(rank)]
    explained = {rank.rank for rank in (*tidied, *symptoms)}
    own = [rank for rank in failed if rank.rank not in explained]
    first_symptom_s = max((rank.ended_s or 0 for rank in symptoms), default=None)
    if first_symptom_s is not None:
        # One that failed long after a victim did is not what the victim died of.
        own = [r for r in own if (r.ended_s or 0) + 2 >= first_symptom_s or r.failure] or own
        tidied = [r for r in tidied if (r.ended_s or 0) + TOGETHER_S >= first_symptom_s]
    finished = any(r.exit_code == 0 for r in ranks.values())
    if own or (tidied and not (symptoms and finished)):
        verdict = _blame(own or tidied)
    elif symptoms:
        verdict = _only_symptoms(ranks, symptoms)
    else:
        return Verdict(
            Tier.CRASH,
            Cause.LAUNCHER_FAILED,
            summary="the command failed, though none of its ranks did",
            advice="see its own output above.",
            retry=Retry.MAYBE,
        )
    if verdict.cause in (Cause.CUDA_VERSION, Cause.CUDA_BAD_ARGUMENT, Cause.CUDA_EXECUTION):
        for gpu in gpu_health.gpus_of([ranks[n] for n in verdict.culprits], snapshot.gpus):
            if note := errors.unsupported_gpu(gpu, snapshot.versions.get("architectures", "")):
                verdict = replace(
                    verdict, cause=Cause.CUDA_VERSION, advice=f"{note}.", retry=Retry.NO
                )
                break
    named = {*verdict.culprits, *verdict.suspects}
    victims = [
        n
        for n, r in ranks.items()
        if n not in named and (_is_symptom(r) or r.waiting_s is not None)
    ]
    return replace(verdict, waiting=ordered(victims))
