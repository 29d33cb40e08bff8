"""The leader's roll call: who has fallen silent, who is back, and who never came."""

from collections.abc import Iterator, Sequence

from ddpwatch import text
from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.members import LOST_S, Member, name_all
from ddpwatch.model import Event, EventName, members_of


def _with_ranks(nodes: Sequence[Member]) -> str:
    ranks = [rank for member in nodes for rank in members_of(member.status.ranks)]
    return name_all(nodes) + (f", with {text.name_ranks(ranks)}," if ranks else "")


class Membership:
    def __init__(self) -> None:
        self._lost: set[int] = set()
        self._said: set[str] = set()

    def call(self, client: ClusterClient, world: int | None, *, due: bool) -> Iterator[Event]:
        """`due` means that every node should have been heard from by now."""
        members = client.members
        lost = {index for index, member in members.items() if member.lost and not member.finished}
        if fallen := [members[index] for index in sorted(lost - self._lost)]:
            message = (
                f"nothing was heard from {_with_ranks(fallen)} for {text.duration(LOST_S)}; the job"
                " is left alone while it makes progress"
            )
            yield Event(EventName.NODE_UNREACHABLE, message)
        if back := [members[index] for index in sorted(self._lost - lost) if index in members]:
            yield Event(EventName.NODE_REACHABLE, f"{_with_ranks(back)} can be heard again")
        self._lost = lost
        for event in (self._releases(client), self._strangers(client, world) if due else None):
            if event and event.name not in self._said:
                self._said.add(event.name)
                yield event

    def _releases(self, client: ClusterClient) -> Event | None:
        own = client.status.release
        others = [member for member in client.members.values() if member.status.release != own]
        if not others:
            return None
        message = (
            f"ddpwatch is {text.shorten(others[0].status.release, 40)} on {name_all(others)} but"
            f" {own} on the leader; install one version everywhere"
        )
        return Event(EventName.NODE_MISMATCHED, message)

    def _strangers(self, client: ClusterClient, world: int | None) -> Event | None:
        statuses = [client.status, *(member.status for member in client.members.values())]
        if len(statuses) == client.config.count:
            return None
        heard = {rank for status in statuses for rank in members_of(status.ranks)}
        missing = set(range(world or 0)) - heard
        if not missing:
            return None
        reasons = (f"node {i} {why}" for i, why in client.unreadable.items())
        why = next(reasons, "their node runs plain torchrun, or can't reach the store")
        message = (
            f"no ddpwatch answers for {text.name_ranks(missing)}: {why}. A hang there is NOT"
            " diagnosed; run the same ddpwatch on every node"
        )
        return Event(EventName.NODE_UNWATCHED, message)
