"""The seven principles that stand between a verdict and the end of a job.

Reporting may rest on a likely guess; ending a job may not. Every diagnosis passes its samples
through `admit`, and every stall's verdict through `review`. The last two principles apply once
the job is being ended: `moved` before the first signal, and `Grace` after it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ddpwatch.diagnose.evidence.waits import Ranks
from ddpwatch.diagnose.gate import actors, groups, guesses, stale, timeouts
from ddpwatch.diagnose.gate.grace import Grace
from ddpwatch.diagnose.gate.second_look import moved
from ddpwatch.diagnose.hangs.findings import Finding
from ddpwatch.diagnose.hangs.holdouts import diagnose_holdouts, works
from ddpwatch.diagnose.verdicts import ordered, with_clocks
from ddpwatch.model import Tier, Verdict

__all__ = ["PRINCIPLES", "Grace", "admit", "moved", "review"]


@dataclass(frozen=True, slots=True)
class Principle:
    states: str
    admit: Callable[[Ranks], Ranks] | None = None  # removes unreliable evidence from the samples
    objection: Callable[[Finding, Ranks], str | None] | None = None  # what could yet end the wait


PRINCIPLES = {
    1: Principle(
        "End no job that a thread or a process could unblock.", objection=actors.objection
    ),
    2: Principle("A group is what its members agree on.", groups.admit, groups.objection),
    3: Principle("Know what a thread waits for.", objection=guesses.objection),
    4: Principle("Evidence that contradicts itself is no evidence.", stale.admit),
    5: Principle("Let torch's own timeout fire.", objection=timeouts.objection),
    6: Principle("Look once more."),  # moved
    7: Principle("Stop no more harshly than torchrun."),  # Grace
}


def admit(ranks: Ranks) -> Ranks:
    for principle in PRINCIPLES.values():
        ranks = principle.admit(ranks) if principle.admit else ranks
    return ranks


def review(finding: Finding, ranks: Ranks) -> Verdict:
    """If a principle objects, sets the verdict's `unless` and demotes a deadlock to a stall."""
    verdict = finding.verdict
    if verdict.tier is Tier.WORKING:
        return verdict  # no default limit ends a working job
    objections = (p.objection(finding, ranks) for p in PRINCIPLES.values() if p.objection)
    unless = next(filter(None, objections), None)
    if unless is None:
        return verdict
    if finding.otherwise:
        plain = review(Finding(finding.otherwise, finding.waits), ranks)
        return replace(plain, unless=plain.unless and unless, unseen=verdict.unseen)
    doubted = verdict.tier is Tier.DEADLOCK
    return replace(_doubt(finding, ranks) if doubted else verdict, unless=unless, doubted=doubted)


def _doubt(finding: Finding, ranks: Ranks) -> Verdict:
    """Demotes a deadlock to a stall, timed by every rank that might still end it."""
    verdict = finding.verdict
    live = [number for number, rank in ranks.items() if rank.alive]
    if working := [number for number in live if works(ranks[number])]:
        verdict = diagnose_holdouts(ranks, working)
    elif verdict.exception and verdict.exception.fatal:
        verdict = replace(verdict, tier=Tier.SILENT)
    else:
        suspects = ordered([*verdict.culprits, *verdict.suspects])
        verdict = replace(verdict, tier=Tier.SILENT, culprits=(), suspects=suspects)
    return with_clocks(verdict, ranks, finding.waits, working or live)
