"""Decides when all ranks must be held between two steps, so that a GPU can cool."""

from collections.abc import Sequence

from ddpwatch.model.nodes import Hold, NodeSummary

LONGEST_S = 1800.0  # a GPU that is still hot by then is not heated by this job
CATCH_UP_S = 2.0


class Cooling:
    """Ranks hear of a hold at different times, so this names a step for all to stop after."""

    def __init__(self) -> None:
        self._hold: Hold | None = None
        self._began_at = 0.0
        self._changed_at = 0.0
        self._barred_until = 0.0

    def update(self, now: float, nodes: Sequence[NodeSummary]) -> Hold | None:
        hot = next((node.hot for node in nodes if node.hot), None)
        if self._hold and now - self._began_at > LONGEST_S:
            self._barred_until = now + LONGEST_S
        if hot is None or now < self._barred_until:
            self._hold = None
            return None
        ahead = max(node.steps for node in nodes)
        if self._hold is None:
            self._hold = Hold(hot, ahead + 1)
            self._began_at = self._changed_at = now
        step = self._hold.step
        held = sum(node.held for node in nodes)
        is_whole = held == sum(node.live for node in nodes)
        # A rank that was past the step when it heard now waits for the others, in the next one.
        if not held or is_whole:
            self._changed_at = now
        elif ahead >= step and now - self._changed_at > CATCH_UP_S:
            step = ahead + 1
            self._changed_at = now
            is_whole = False
        self._hold = Hold(self._hold.reason, step, is_whole)
        return self._hold
