"""Warns of what ddpwatch can't see in this job."""

from ddpwatch import masking
from ddpwatch.diagnose.alarms import blind_spots
from ddpwatch.model import Event, EventName, Outcome
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.job_view import WholeJob


class BlindSpotAlarm(Alarm):
    def check(self, job: WholeJob | None) -> None:
        if self.node.has_failed:
            return
        for event in filter(None, self._find()):
            self.context.events.once(event)

    def _find(self) -> list[Event | None]:
        node = self.node
        gpus = self.context.gpus
        table = node.observer.process_table
        beats = node.observer.beats()
        full = node.target.heartbeats.full()
        found: list[Event | None] = [blind_spots.of_probe(b.format, b.losses) for b in beats]
        found += blind_spots.find(node.ranks, node.snapshot.versions, clash=table.clash, full=full)
        if gpus.monitor.ready and (gpus.warn_if_absent or not gpus.monitor.absent):
            found.append(blind_spots.unread_gpus(node.ranks, gpus.monitor.poll()))
        if error := next((beat.error for beat in beats if beat.error), None):
            message = f"the probe met an error, and may miss faults: {masking.redact(error)}"
            found.append(Event(EventName.PROBE_ERROR, message))
        silent = [rank for rank, process in table.ranks.items() if process.beat is None]
        # A shell that outlives its ranks is listed in their place, and has no probe.
        is_short = silent and table.reporters < len(table.ranks)
        if is_short and node.summary.outcome is Outcome.SUCCEEDED:
            found.append(blind_spots.never_reported(silent, full))
        return found
