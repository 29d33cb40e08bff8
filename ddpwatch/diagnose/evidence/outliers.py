"""The ranks whose stacks differ from the rest, in a single dump. A hint, not a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ddpwatch.diagnose.evidence import phases, work
from ddpwatch.diagnose.verdicts import minority, ordered, place
from ddpwatch.model import Phase, RankSample, Site, State


def find_outliers(samples: Sequence[RankSample]) -> tuple[tuple[int, ...], list[Site]]:
    """Returns the ranks to look at first, if any stand out, and where every rank is."""
    ranks = [replace(rank, phase=phases.phase(rank)) for rank in samples]
    by_line = defaultdict(list)
    for rank in ranks:
        by_line[place(phases.where(rank))].append(rank)
    waiters = {r.rank for r in ranks if r.phase is Phase.COLLECTIVE or work.inside_torch(r)}
    seen = {rank.rank for rank in ranks if rank.threads}
    frozen = {rank.rank for rank in ranks if rank.state is State.STOPPED}
    sides = [[rank.rank for rank in together] for key, together in by_line.items() if key]
    outliers = (
        (frozen if len(frozen) < len(ranks) else set())
        or (seen - waiters if waiters else set())
        or minority(sides)
    )
    sites = [
        Site(
            ordered(r.rank for r in together),
            together[0].rank in waiters,
            phases.where(together[0]),
        )
        for together in by_line.values()
    ]
    sites.sort(key=lambda site: (site.ranks[0] not in outliers, len(site.ranks)))
    return ordered(outliers), sites
