"""The odd rank out, from one look at stacks alone. A hint, not a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ddpwatch.diagnose import phases, work
from ddpwatch.diagnose.verdicts import minority, ordered, place
from ddpwatch.model import Phase, RankSample, Site, State


def find_outliers(samples: Sequence[RankSample]) -> tuple[tuple[int, ...], list[Site]]:
    """The ranks to look at first, if any stand out, and where every rank is."""
    ranks = [replace(rank, phase=phases.phase(rank)) for rank in samples]
    spots = defaultdict(list)
    for rank in ranks:
        spots[place(phases.where(rank))].append(rank)
    waiters = {
        rank.rank for rank in ranks if rank.phase is Phase.COLLECTIVE or work.inside_torch(rank)
    }
    seen = {rank.rank for rank in ranks if rank.threads}
    frozen = {rank.rank for rank in ranks if rank.state is State.STOPPED}
    sides = [[rank.rank for rank in spot] for key, spot in spots.items() if key]
    odd = (
        (frozen if len(frozen) < len(ranks) else set())
        or (seen - waiters if waiters else set())
        or minority(sides)
    )
    sites = [
        Site(ordered(r.rank for r in spot), spot[0].rank in waiters, phases.where(spot[0]))
        for spot in spots.values()
    ]
    return ordered(odd), sorted(sites, key=lambda site: (site.ranks[0] not in odd, len(site.ranks)))
