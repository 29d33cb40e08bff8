"""How the run is doing right now."""

from ddpwatch.model import Snapshot, Verdict
from ddpwatch.report.events import Events
from ddpwatch.report.runs import RunFolder
from ddpwatch.settings import Settings


class Board:
    def __init__(self, run: RunFolder, events: Events, settings: Settings) -> None:
        self._run, self._events, self._settings = run, events, settings

    def show(self, snapshot: Snapshot, verdict: Verdict | None, pause: str | None) -> None:
        """Each tick: this node's ranks and GPUs, and the stall's verdict so far, if known here."""

    def summarize(self) -> None:
        """Just before `job_finished`."""

    def close(self) -> None:
        """The run is over."""
