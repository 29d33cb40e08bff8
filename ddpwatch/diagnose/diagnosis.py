"""One snapshot in, one verdict out. A saved incident replays through this to the same verdict."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ddpwatch.diagnose import crashes, gate, gpu_health, link_health, nodes
from ddpwatch.diagnose.alarms import ruin
from ddpwatch.diagnose.evidence import phases, stack_split
from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.hangs import (
    clashing_groups,
    endless_datasets,
    findings,
    mismatch_advice,
    out_of_step,
)
from ddpwatch.diagnose.verdicts import ordered, with_sites
from ddpwatch.model import Cause, Phase, RankSample, Retry, Snapshot, State, Tier, Verdict


def diagnose(snapshot: Snapshot) -> Verdict | None:
    """Returns None if there is nothing to say: every rank has exited, or none can be seen."""
    if snapshot.ruin:
        return ruin.verdict(snapshot.ruin)
    if not (snapshot.ranks or snapshot.failed or snapshot.overheating):
        return None  # as in every tick of a job that makes progress
    ranks = gate.admit({rank.rank: rank for rank in _with_phases(snapshot.ranks)})
    seen = {n: rank for n, rank in ranks.items() if rank.state is not State.UNREACHABLE}
    if snapshot.overheating or snapshot.failed:
        found = _overheating(snapshot) if snapshot.overheating else crashes.diagnose(seen, snapshot)
        verdict = nodes.explain(found, seen, snapshot)
    else:
        finding = findings.diagnose(seen)
        if finding is None or finding.verdict.tier is Tier.PAUSED:
            return finding.verdict if finding else None
        located = nodes.explain(finding.verdict, seen, snapshot)
        verdict = gate.review(replace(finding, verdict=located), ranks)
    if out_of_step.explains(verdict, snapshot):
        verdict = out_of_step.trace_back(verdict, seen, snapshot)
        return nodes.locate(gpu_health.explain(verdict, snapshot), snapshot)
    verdict = link_health.explain(verdict, snapshot)
    verdict = endless_datasets.explain(verdict, seen, snapshot.blocks)
    verdict = clashing_groups.explain(verdict, seen)
    sides = stack_split.find(_involved(verdict, seen))
    verdict = replace(verdict, divergence=stack_split.describe(sides))
    verdict = mismatch_advice.refine(verdict, sides, snapshot.blocks)
    return nodes.locate(with_sites(gpu_health.explain(verdict, snapshot), ranks), snapshot)


def _involved(verdict: Verdict, ranks: Ranks) -> list[RankSample]:
    """Nobody after an error, which is itself the reason why the ranks' stacks differ."""
    if verdict.cause not in mismatch_advice.CAUSES and (
        verdict.exception or verdict.tier is Tier.CRASH
    ):
        return []
    named = (*verdict.culprits, *verdict.suspects, *verdict.waiting)
    return [ranks[number] for number in ordered(named) if number in ranks]


def _with_phases(ranks: Iterable[RankSample]) -> Iterator[RankSample]:
    known: dict[object, Phase] = {}
    for rank in ranks:
        key = phases.phase_key(rank)
        phase = known[key] = known.get(key) or phases.phase(rank)
        yield rank if phase is rank.phase else replace(rank, phase=phase)


def _overheating(snapshot: Snapshot) -> Verdict:
    # Across nodes an index is ambiguous, so the GPUs are marked as well.
    gpus = [gpu for gpu in snapshot.gpus if gpu.overheating] or [
        gpu for gpu in snapshot.gpus if gpu.index in snapshot.overheating
    ]
    users = [r.rank for r in snapshot.ranks if any(gpu.is_one_of(r.gpu_uuids) for gpu in gpus)]
    return Verdict(
        Tier.CRASH,
        Cause.GPU_OVERHEATED,
        suspects=ordered(users),
        summary=" and ".join(map(gpu_health.label, gpus))
        + " stayed near its shutdown temperature, and --on-overheat is kill",
        advice="the cooling is not enough.",
        retry=Retry.ELSEWHERE,
    )
