"""The leader's events about other nodes: which are lost, which are back, and which never came."""

from collections.abc import Iterator, Sequence

from ddpwatch import text
from ddpwatch.cluster.members import LOST_S, Member, name_all
from ddpwatch.cluster.state import ClusterView
from ddpwatch.model import Event, EventName, members_of
from ddpwatch.model.nodes import NodeStatus


def _with_ranks(nodes: Sequence[Member]) -> str:
    ranks = [rank for member in nodes for rank in members_of(member.status.ranks)]
    return name_all(nodes) + (f", with {text.name_ranks(ranks)}," if ranks else "")


class Membership:
    def __init__(self) -> None:
        self._lost: set[int] = set()
        self._emitted: set[EventName] = set()

    def update(
        self, view: ClusterView, own: NodeStatus, world: int | None, *, due: bool
    ) -> Iterator[Event]:
        """`due` means that every node should have been heard from by now."""
        members = view.members
        lost = {index for index, member in members.items() if member.lost and not member.finished}
        if newly := [members[index] for index in sorted(lost - self._lost)]:
            message = (
                f"nothing was heard from {_with_ranks(newly)} for {text.duration(LOST_S)}; the job"
                " is left alone while it makes progress"
            )
            yield Event(EventName.NODE_UNREACHABLE, message)
        if back := [members[index] for index in sorted(self._lost - lost) if index in members]:
            yield Event(EventName.NODE_REACHABLE, f"{_with_ranks(back)} can be heard again")
        self._lost = lost
        for event in (_other_release(view, own), _unwatched(view, own, world) if due else None):
            if event and event.name not in self._emitted:
                self._emitted.add(event.name)
                yield event


def _other_release(view: ClusterView, own: NodeStatus) -> Event | None:
    others = [member for member in view.members.values() if member.status.release != own.release]
    if not others:
        return None
    message = (
        f"ddpwatch is {text.shorten(others[0].status.release, 40)} on {name_all(others)} but"
        f" {own.release} on the leader; install one version everywhere"
    )
    return Event(EventName.NODE_MISMATCHED, message)


def _unwatched(view: ClusterView, own: NodeStatus, world: int | None) -> Event | None:
    statuses = [own, *(member.status for member in view.members.values())]
    if len(statuses) == view.config.count:
        return None
    missing = set(range(world or 0)).difference(*(members_of(s.ranks) for s in statuses))
    reasons = (f"node {i} {why}" for i, why in view.unreadable.items())
    why = next(reasons, "their node runs plain torchrun, or can't reach the store")
    message = (
        f"no ddpwatch answers for {text.name_ranks(missing)}: {why}. A hang there is NOT"
        " diagnosed; run the same ddpwatch on every node"
    )
    return Event(EventName.NODE_UNWATCHED, message) if missing else None
