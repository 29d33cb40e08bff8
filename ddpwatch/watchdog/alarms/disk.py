"""Raises `disk_running_out`, once for each file system that the job is filling."""

import time
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass

from ddpwatch.background import TaskQueue
from ddpwatch.diagnose.alarms import running_out
from ddpwatch.diagnose.alarms.growth import PERIOD_S, UsageHistory
from ddpwatch.diagnose.alarms.next_checkpoint import NextCheckpoint, may_yet_rotate
from ddpwatch.model import AlarmEvent, CheckpointUse
from ddpwatch.observe.heartbeats import Heartbeat
from ddpwatch.observe.resources.disks import DiskReading, Disks
from ddpwatch.watchdog.alarms.alarm import Alarm
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.job_view import WholeJob
from ddpwatch.watchdog.node import Node

DEAD_AFTER_S = 20.0
MAX_DEAD = 8  # each dead mount keeps a thread for good
FIRST_DISCOVERY_S = 10.0  # the gap between two discoveries doubles from this
LAST_DISCOVERY_S = 600.0
MAX_SAVES = 128


@dataclass(frozen=True, slots=True)
class _DiskRequest:
    at: float
    saves: list[CheckpointUse]  # those that were over
    rescuing: bool
    readings: Future[list[DiskReading]]


class DiskAlarm(Alarm):
    """Only another thread touches the disks."""

    def __init__(self, context: RunContext, node: Node) -> None:
        super().__init__(context, node)
        self._tasks = TaskQueue()
        self._disks: Disks | None = None
        self._request: _DiskRequest | None = None
        self._due_at = self._discover_at = 0.0
        self._discovery_gap_s = FIRST_DISCOVERY_S
        self._saves: dict[tuple[int, float], CheckpointUse] = {}  # by rank and time; oldest first
        self._reported: dict[int, object] = {}  # what each rank last said of its saves
        self._roomy = False  # several more checkpoints will fit
        self._histories: defaultdict[int, UsageHistory] = defaultdict(UsageHistory)
        self._checkpoints: defaultdict[int, NextCheckpoint] = defaultdict(NextCheckpoint)
        self._raised: set[int] = set()

    def check(self, job: WholeJob | None) -> None:
        now = time.monotonic()
        beats, pids = self.node.training()
        if not pids:
            return
        request = self._request
        disks = self._disks
        if disks is None or disks.pids != pids:
            disks = self._disks = Disks(pids, disks.dead if disks else ())
            self._discover_at = now
        if request and request.readings.done():
            # Only a later heartbeat tells whether a save had begun by the time of the reading.
            heard = all(beat.at > request.at for beat in beats.values())
            if heard or now > request.at + PERIOD_S:
                self._request = None
                self._examine(request, beats, heard=heard)
        elif request and now > request.at + DEAD_AFTER_S and len(disks.dead) < MAX_DEAD:
            self._disks = Disks(pids, (*disks.dead, disks.touching or ""))
            self._tasks = TaskQueue()
            self._request = None
            self._discover_at = now
            return
        if self._note_saves(beats) and not self._roomy:
            self._due_at = now
        if self._request is None and now >= self._due_at:
            self._ask(now, disks, rescuing=_rescuing(beats))

    def _note_saves(self, beats: dict[int, Heartbeat]) -> bool:
        """A save is over, renaming and deleting included, once its rank has taken another step."""
        new = False
        for rank, beat in beats.items():
            if not beat.saves:
                continue
            progress = beat.steps + beat.heartbeats
            last = beat.saves[-1]
            report = last.at, last.path, last.progress < progress
            if report == self._reported.get(rank):
                continue
            self._reported[rank] = report
            over = {(rank, s.at): s for s in beat.saves if 0 < s.progress < progress}
            new = new or not over.keys() <= self._saves.keys()
            self._saves = dict(list((self._saves | over).items())[-MAX_SAVES:])
        return new

    def _ask(self, now: float, disks: Disks, *, rescuing: bool) -> None:
        saves = list(self._saves.values())
        discovers = now >= self._discover_at
        context = self.context
        if discovers:
            self._discover_at = now + self._discovery_gap_s
            self._discovery_gap_s = min(LAST_DISCOVERY_S, 2 * self._discovery_gap_s)

        def read() -> list[DiskReading]:
            if discovers:
                folders = context.folder.path, context.settings.rescue
                disks.discover([str(folder.absolute()) for folder in folders if folder])
            return disks.read(saves)

        self._due_at = now + PERIOD_S
        self._request = _DiskRequest(time.monotonic(), saves, rescuing, self._tasks.submit(read))

    def _examine(self, request: _DiskRequest, beats: dict[int, Heartbeat], *, heard: bool) -> None:
        readings = request.readings.result()
        over = {save.at for save in request.saves}
        begun = [s.at for beat in beats.values() for s in beat.saves if s.progress]
        saving = any(at not in over and at <= r.at for at in begun for r in readings[-1:])
        between_saves = heard and not saving and not request.rescuing
        self._roomy = bool(request.saves)
        for reading in readings:
            if reading.device in self._raised:
                continue
            if event := self._judge(request.at, reading, between_saves=between_saves):
                self._raised.add(reading.device)
                self.context.emit(event)
            self._due_at = min(self._due_at, request.at + self._histories[reading.device].period_s)
            if reading.capacity.free < sum(file.size for file in reading.files[-16:]) * 4:
                self._roomy = False

    def _judge(self, at: float, reading: DiskReading, *, between_saves: bool) -> AlarmEvent | None:
        capacity = reading.capacity
        files = reading.files
        device = reading.device
        growth = self._histories[device].add(at, capacity.used, capacity.free)
        if between_saves and files:
            shortage = self._checkpoints[device].shortage(at, capacity.free, files)
            if shortage:
                return running_out.checkpoint(shortage, capacity)
        if growth is None or may_yet_rotate(files, growth.grown):
            return None
        ours = self._disks and self._disks.may_have_written(reading, growth.grown // 2)
        return running_out.disk(growth, capacity) if ours else None


def _rescuing(beats: dict[int, Heartbeat]) -> bool:
    return any(beat.rescue and beat.rescue.busy for beat in beats.values())
