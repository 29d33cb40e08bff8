"""The roles, names and source lines of an incident's ranks, shared by all parts of the page."""

import os
from collections.abc import Collection
from dataclasses import replace

from ddpwatch import text
from ddpwatch.diagnose import gate
from ddpwatch.diagnose.evidence import phases, waits
from ddpwatch.diagnose.hangs import deadlocks
from ddpwatch.model import Excerpt, Group, Incident, RankSample, State, Tier, Where
from ddpwatch.report import console

ROLES = ("culprit", "suspect", "waiting", "other")  # in the order in which they are shown
_LABELS = {(Tier.WORKING, "culprit"): "holdout", (Tier.CRASH, "waiting"): "victim"}


class IncidentView:
    """Read-only lookups over one incident. It does no I/O, so any machine draws the same page."""

    def __init__(self, incident: Incident) -> None:
        verdict = self.verdict = incident.verdict
        self.incident = incident
        self.ranks = gate.admit({r.rank: replace(r, phase=phases.phase(r)) for r in incident.ranks})
        deadlocked = verdict.tier is Tier.DEADLOCK
        self._mismatch = deadlocks.find_mismatch(self.ranks) if deadlocked else None
        self.hosts = console.hosts_of(incident.ranks)
        self.named = {*verdict.culprits, *verdict.suspects}
        self._roles = {
            **dict.fromkeys(verdict.waiting, "waiting"),
            **dict.fromkeys(verdict.suspects, "suspect"),
            **dict.fromkeys(verdict.culprits, "culprit"),
        }
        self._locations = {rank: site.where for site in verdict.sites for rank in site.ranks}
        self._verdict_files = {where.file for where in verdict.where}
        folders = [
            os.path.dirname(site.where.file)
            for site in verdict.sites
            if site.where and os.path.isabs(site.where.file) and phases.is_users(site.where.file)
        ]
        self._root = os.path.commonpath(folders).rstrip("/") + "/" if folders else "/"

    def role(self, rank: int) -> str:
        return self._roles.get(rank, "other")

    def label(self, role: str) -> str:
        """A rank that is only busy is not to blame, and after a crash nobody waits any more."""
        return _LABELS.get((self.verdict.tier, role), role)

    def sizes_differ(self, group: Group, number: int) -> bool:
        """Returns True if this collective's sizes caused the deadlock.

        Most collectives' may differ.
        """
        found = self._mismatch
        at = found and found.in_size and (waits.identity(found.group), found.seq)
        return at == (waits.identity(group), number)

    def order(self, ranks: Collection[int]) -> tuple[int, int, int]:
        """Returns a key that sorts the groups at fault first, and then the smallest."""
        return ROLES.index(self.role(min(ranks))), len(ranks), min(ranks)

    def name(self, ranks: Collection[int], most: int = 4) -> str:
        named = text.name_ranks(ranks, most)
        return f"{len(ranks):,} {named.replace('ranks', 'ranks:')}" if len(ranks) > 8 else named

    def on_hosts(self, ranks: Collection[int]) -> str:
        return console.on_hosts(sorted(ranks), self.hosts)

    def where(self, rank: int) -> Where | None:
        return self._locations.get(rank)

    def is_users(self, file: str) -> bool:
        return file in self._verdict_files or phases.is_users(file)

    def path(self, file: str) -> str:
        """Returns the path relative to the user's project, or to the library's folder."""
        if phases.is_users(file):
            return file.removeprefix(self._root) if self._root != "/" else file
        return file.rpartition("-packages/")[2].rpartition("/lib/")[2]

    def excerpt(self, where: Where) -> Excerpt | None:
        for excerpt in self.incident.excerpts:
            if (excerpt.file, excerpt.line) == (where.file, where.line):
                return excerpt
        return Excerpt(where.file, where.line, where.line, (where.code,)) if where.code else None


def doing(rank: RankSample) -> str:
    """Says what the rank is doing, in a word or two."""
    if not rank.alive:
        return str(rank.state)
    if rank.state is State.STOPPED:
        return "stopped by a signal"
    return f"in {rank.call.name}" if rank.call else f"phase: {rank.phase}"
