"""Which step a GPU's weights are at, when the CPU has queued later ones. No GPU has run this.

The thread that saves launches no kernel and never waits for the training stream, which may be hung.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable

from .models import RescueError, torch

if TYPE_CHECKING:
    from .state import Boundary


def _mark() -> Any:
    event = torch().cuda.Event()
    event.record()
    return event


class QueuedStep:
    """Made at a boundary, on the training thread."""

    def __init__(self, optimizers: dict[str, Any]) -> None:
        self._finished = _mark()
        self._next_update: Any = None
        # Adam counts its steps on the host, so that count runs ahead with the CPU.
        self._host = {
            name: {
                index: {k: v.clone() for k, v in state.items() if torch().is_tensor(v) and v.is_cpu}
                for index, state in optimizer.state_dict()["state"].items()
            }
            for name, optimizer in optimizers.items()
        }

    def note_next_update(self) -> None:
        self._next_update = self._next_update or _mark()

    def is_current(self) -> bool:
        """True if the GPU has finished this step, and has not come to the next update."""
        return bool(
            self._finished.query() and not (self._next_update and self._next_update.query())
        )

    def await_finish(self) -> None:
        self._finished.synchronize()

    def check_not_overwritten(self) -> None:
        if not self.is_current():
            raise RescueError("the GPU began the next update while the state was being copied")

    def with_host_state(self, name: str, state: dict[Any, Any]) -> dict[Any, Any]:
        return {index: {**state[index], **host} for index, host in self._host[name].items()}


def finished_on_gpu(boundaries: Iterable[Boundary]) -> Boundary:
    for boundary in list(boundaries):
        if boundary.queued and boundary.queued.is_current():
            return boundary
    raise RescueError("the GPU is not between two updates of the optimizer")
