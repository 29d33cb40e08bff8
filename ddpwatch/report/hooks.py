"""--notify and --on-incident."""

from pathlib import Path

from ddpwatch.model import Incident
from ddpwatch.report.events import Events
from ddpwatch.settings import Settings


class Hooks:
    def __init__(self, settings: Settings, events: Events) -> None:
        self._settings, self._events = settings, events

    def incident_saved(self, folder: Path, incident: Incident) -> None:
        """After each write of an incident, once all its files are there, or have failed."""

    def close(self) -> None:
        """The run is over."""
