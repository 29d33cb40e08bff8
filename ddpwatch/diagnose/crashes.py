"""The verdict on a job that failed: the rank that failed first, not its victims."""

import signal
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ddpwatch import text
from ddpwatch.diagnose import aborts, errors, gpu_health
from ddpwatch.diagnose.errors import several_ranks
from ddpwatch.diagnose.errors.distributed import MISMATCH_ADVICE
from ddpwatch.diagnose.evidence import phases, waits
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs.advice import Advice
from ddpwatch.diagnose.verdicts import ONE_CALL_MORE, headline, left_early, ordered, place
from ddpwatch.model import Cause, Phase, RankSample, Retry, Snapshot, State, Tier, Verdict

TOGETHER_S = 0.5  # the order of failures that are this close together means nothing
_MAY_BE_OF_PEERS = (Cause.EXCEPTION, Cause.COMPILE_FAILED, Cause.FILE_SYSTEM)
SEE_OUTPUT = "see its own output above."


class Death(NamedTuple):
    """How one rank failed, without regard to the others."""

    cause: Cause
    happened: str  # what follows "rank 3" in a summary
    advice: str
    retry: Retry = Retry.MAYBE

    def verdict(
        self, summary: str, culprits: Iterable[int], suspects: Iterable[int] = ()
    ) -> Verdict:
        named = Verdict(Tier.CRASH, self.cause, ordered(culprits), ordered(suspects))
        return replace(named, summary=summary, advice=self.advice, retry=self.retry)


def _kind(rank: RankSample) -> errors.ErrorPattern | None:
    return errors.kind_of(rank.failure) if rank.failure else None


def _signal(rank: RankSample) -> int | None:
    code = rank.exit_code or 0
    # A shell wrapper reports its child's signal as 128 + N.
    return -code if code < 0 else code - 128 if 128 < code < 160 and not rank.failure else None


def _has_failed(rank: RankSample) -> bool:
    vanished = rank.state is State.EXITED and rank.exit_code is None
    return bool(rank.exit_code) or vanished or rank.raised_fatally


def _aborted_by_backend(rank: RankSample) -> bool:
    """Says whether a native thread, such as gloo's or NCCL's, has aborted the rank."""
    aborted = _signal(rank) == signal.SIGABRT
    return aborted and rank.distributed and aborts.died_in_native_thread(rank)


def _aborted_in_collective(rank: RankSample) -> bool:
    """Goes by the stack, since a rank's last report may be older than its process group.

    The signal is unknown if another rank started this one, as under Lightning's own launcher.
    """
    aborted = rank.exit_code is None or _signal(rank) == signal.SIGABRT
    return aborted and aborts.died_in_native_thread(rank) and aborts.waits_in(rank) is not None


def _is_victim(rank: RankSample) -> bool:
    kind = _kind(rank)
    return (kind is not None and kind.symptom) or _aborted_by_backend(rank)


def _maybe_stopped_by_launcher(rank: RankSample) -> bool:
    """After one rank fails, a launcher sends the others SIGTERM, and may keep no exit codes."""
    unexplained = not rank.failure and not rank.oom_killed
    return unexplained and (rank.exit_code is None or _signal(rank) == signal.SIGTERM)


def only_victims(ranks: Ranks) -> bool:
    """Returns True if every rank that failed did so because of a peer."""
    failed = [r for r in ranks.values() if _has_failed(r) and not _maybe_stopped_by_launcher(r)]
    return bool(failed) and all(map(_is_victim, failed))


def _death(rank: RankSample) -> Death:
    failure = rank.failure
    number = _signal(rank)
    if failure and (failure.fatal or not number):
        happened = f"raised {headline(failure)}"
        if failure.type == "SystemExit":
            happened = f"called sys.exit({text.shorten(failure.message, 200)})"
        if failure.type.endswith("RescueError"):
            advice = "the job's rescue can't be loaded, and is kept. The error says what to do."
            return Death(Cause.CHECKPOINT_DAMAGED, happened, advice, Retry.NEVER)
        if kind := _kind(rank):
            retry = Retry.NEVER if failure.certain else kind.retry
            return Death(kind.cause, happened, kind.advice, retry)
        if failure.certain:
            advice = "the mistake is in the script's source, so a restart would fail the same way."
            return Death(Cause.EXCEPTION, happened, f"{advice} Mend the line shown.", Retry.NEVER)
        advice = "ddpwatch does not know this error. Start from the line shown, and its traceback."
        return Death(Cause.EXCEPTION, happened, advice)
    if rank.oom_killed:
        advice = "the host, or the job's cgroup, ran out of memory. Use fewer loader workers, or"
        happened = "was killed by SIGKILL, from the kernel's OOM killer"
        return Death(Cause.OOM_KILLED, happened, f"{advice} ask for more.")
    if number:
        name = next((s.name for s in signal.Signals if s == number), f"signal {number}")
        advice = "a fault in native code: an extension, a library or a driver."
        if number == signal.SIGKILL:
            advice = "the OOM killer (see dmesg), a scheduler's limit, or somebody's kill -9."
        elif number == signal.SIGBUS:
            advice = "mapped memory was missing: /dev/shm is full, or a mapped file was truncated."
        elif number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            advice = "something other than ddpwatch signalled it."
        return Death(Cause.SIGNAL, f"was killed by {name}", advice)
    if rank.exit_code:
        return Death(Cause.EXIT_CODE, f"exited with code {rank.exit_code}", SEE_OUTPUT)
    advice = "a signal such as SIGKILL, or os._exit. See dmesg."
    return Death(Cause.VANISHED, "died with no Python exception", advice)


def _order_of_failure(rank: RankSample) -> tuple[float, int]:
    """A rank that was killed is noticed later than the error that it causes in a peer."""
    killed = not rank.failure and _signal(rank) not in (None, signal.SIGTERM, signal.SIGABRT)
    return -(rank.ended_s or 0) - TOGETHER_S * killed, rank.rank


def _blame_first(failed: list[RankSample]) -> Verdict:
    """Blames the first to fail, and those that failed with it in the same way and place."""

    def manner(rank: RankSample) -> object:
        return _death(rank).cause, place(phases.where(rank, at_raise=True))

    first = min(failed, key=_order_of_failure)
    together = [r for r in failed if (first.ended_s or 0) - (r.ended_s or 0) <= TOGETHER_S]
    alike = [r.rank for r in together if manner(r) == manner(first)]
    death = _death(first)
    summary = f"{text.name_ranks(alike)} {death.happened}"
    # A launcher ends the others as soon as one dies, and without exit codes they look the same.
    tie = death.cause == Cause.VANISHED and len(alike) > 1
    verdict = death.verdict(summary, (), alike) if tie else death.verdict(summary, alike)
    return replace(verdict, exception=first.failure)


def _mismatch(ranks: Ranks, failed: list[RankSample]) -> Verdict | None:
    found = aborts.find(ranks, failed)
    if found is None:
        return None
    who = text.name_ranks(rank.rank for rank in failed)
    happened = _death(failed[0]).happened
    advice = MISMATCH_ADVICE
    if not failed[0].failure:
        happened = f"{'was' if len(failed) == 1 else 'were'} aborted"
    if found.sides > 1:
        summary = f"{who} {happened} while ranks were in different collective calls"
    elif failed[0].failure:
        summary = f"{who} {happened}"
    else:
        summary = f"{who} {happened} in a collective call, as gloo does when the sizes don't match"
        advice = f"{Advice.SIZES.says()} The output above has the reason for the abort."
    death = Death(Cause.COLLECTIVE_MISMATCH, happened, advice, Retry.NO)
    verdict = death.verdict(summary, found.culprits, () if found.culprits else found.involved)
    return replace(verdict, waiting=ordered(found.involved))


def _gloo_abort(ranks: Ranks, failed: list[RankSample]) -> Verdict | None:
    """No peer's exit makes gloo abort a rank, so only a failure of a peer's own comes first."""
    aborted = list(filter(_aborted_in_collective, failed))
    if not aborted or not aborts.uses_gloo(ranks, aborted):
        return None
    for rank in ranks.values():
        explained = _aborted_in_collective(rank) or _maybe_stopped_by_launcher(rank)
        if (_has_failed(rank) or phases.failure_of(rank)) and not (explained or _is_victim(rank)):
            return None
    return _mismatch(ranks, aborted)


def _finished_early(
    finished: list[RankSample], victims: list[RankSample], peers: list[RankSample]
) -> Verdict:
    left = [rank.rank for rank in finished]
    who = text.name_ranks(left)
    needy = text.name_ranks(rank.rank for rank in victims)
    summary = f"{who} finished early, and {needy} then failed in a collective"
    advice = f"{who} made fewer collective calls than the others. Every rank must make the same."
    death = Death(Cause.HOLDOUT_ENDED, "", advice, Retry.NO)
    waiters = [rank for rank in (*victims, *peers) if rank.rank not in left]
    if left_early(finished, waiters):
        return replace(death.verdict(summary, left), waiting=ordered(r.rank for r in victims))
    everyone = [*left, *(rank.rank for rank in waiters)]
    return replace(death.verdict(summary, (), everyone), advice=ONE_CALL_MORE)


def _is_away(rank: RankSample) -> bool:
    waiting = rank.waiting_s is not None or rank.call or rank.phase is Phase.COLLECTIVE
    return rank.alive and not waiting and not _is_victim(rank)


def _explain_victims(ranks: Ranks, victims: list[RankSample]) -> Verdict:
    """Explains a job in which no rank failed of its own accord."""
    numbers = waits.peers_of(ranks, victims) - {rank.rank for rank in victims}
    peers = [ranks[number] for number in sorted(numbers)]
    timed_out = any(_death(rank).cause == Cause.COLLECTIVE_TIMEOUT for rank in victims)
    raising = [rank for rank in peers if phases.failure_of(rank) and not _is_victim(rank)]
    if raising and not timed_out:
        return _blame_first(raising)
    if finished := [rank for rank in peers if rank.phase is Phase.EXIT and not rank.failure]:
        return _finished_early(finished, victims, peers)
    aborted = [
        r for r in victims if _aborted_by_backend(r) or _death(r).cause == Cause.COLLECTIVE_MISMATCH
    ]
    if aborted and (verdict := _mismatch(ranks, aborted)):
        return verdict
    # What is left is a timeout or a lost connection. Whoever was not waiting is the holdout.
    away = [rank.rank for rank in peers if _is_away(rank)]
    first = max(victims, key=lambda rank: rank.ended_s or 0)
    death = _death(first)
    summary = f"rank {first.rank} {death.happened}"
    if away and timed_out:
        return death.verdict(
            f"{text.name_ranks(away)} kept the others waiting until {summary}", away
        )
    return death.verdict(summary, (), [*away, *(rank.rank for rank in aborted)])


def _check_peers(verdict: Verdict, ranks: Ranks) -> Verdict:
    """An error may be explained by what the other ranks did."""
    failure = verdict.exception
    if failure is None or verdict.cause not in _MAY_BE_OF_PEERS:
        return verdict
    others = [r for r in ranks.values() if r.failure is not failure]
    failures = [None if _is_victim(rank) else phases.failure_of(rank) for rank in others]
    if kind := several_ranks.kind_of(failure, failures):
        return replace(verdict, cause=kind.cause, advice=kind.advice, retry=kind.retry)
    return verdict


def _check_architecture(verdict: Verdict, ranks: Ranks, snapshot: Snapshot) -> Verdict:
    """On a GPU that the build has no kernels for, CUDA raises errors of several kinds."""
    kernels = Cause.CUDA_VERSION, Cause.CUDA_BAD_ARGUMENT, Cause.CUDA_EXECUTION
    if verdict.cause in (*kernels, Cause.GPU_LIBRARY_FAILED):
        for gpu in gpu_health.gpus_of([ranks[n] for n in verdict.culprits], snapshot.gpus):
            if note := errors.unsupported_gpu(gpu, snapshot.versions.get("architectures", "")):
                return replace(verdict, cause=Cause.CUDA_VERSION, advice=f"{note}.", retry=Retry.NO)
    return verdict


def diagnose(ranks: Ranks, snapshot: Snapshot) -> Verdict:
    failed = [rank for rank in ranks.values() if _has_failed(rank)]
    stopped = list(filter(_maybe_stopped_by_launcher, failed))
    victims = list(filter(_is_victim, failed))
    own = [r for r in failed if not _maybe_stopped_by_launcher(r) and not _is_victim(r)]
    if victims:
        # One that failed long after a victim did is not what the victim died of.
        first_victim_s = max(rank.ended_s or 0 for rank in victims)
        own = [r for r in own if (r.ended_s or 0) + 2 >= first_victim_s or r.failure] or own
        stopped = [r for r in stopped if (r.ended_s or 0) + TOGETHER_S >= first_victim_s]
    finished = any(rank.exit_code == 0 for rank in ranks.values())
    if mismatch := _gloo_abort(ranks, failed):
        verdict = mismatch
    elif own or (stopped and not (victims and finished)):
        verdict = _blame_first(own or stopped)
    elif victims:
        verdict = _explain_victims(ranks, victims)
    else:
        summary = "the command failed, though none of its ranks did"
        return Death(Cause.LAUNCHER_FAILED, "", SEE_OUTPUT).verdict(summary, ())
    waiting = {n for n, rank in ranks.items() if _is_victim(rank) or rank.waiting_s is not None}
    waiting = waiting.union(verdict.waiting) - {*verdict.culprits, *verdict.suspects}
    verdict = _check_peers(verdict, ranks)
    return replace(_check_architecture(verdict, ranks, snapshot), waiting=ordered(waiting))
