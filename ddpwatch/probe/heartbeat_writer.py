"""Samples one process, and writes its heartbeats in the detail that the watchdog asks for."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from time import monotonic
from types import FrameType
from typing import Any, Callable

from . import files, frames, torch_api
from .hooks import dead_threads, ending, origins
from .hooks.checkpoints import CheckpointLog
from .identity import environment
from .pace import Pace
from .process import ProbedProcess
from .protocol import VERSION, Report, Request
from .stacks import awaited, details, exceptions
from .stacks.empty_loader import EmptyLoaderWatch
from .stacks.idle import IdleReader
from .stacks.thread_sampler import TrainingThreadSampler

CLEANUP_COLLECTIVES = 2  # an exception handler may run this many just to clean up
RESTING_S = 0.35  # longer than the time between two samples
HISTORY_REPEATED_S = 2.0  # for a watchdog that misses the first report
DETAIL_THREADS = 1
DETAIL_OPS = 2


class HeartbeatWriter:
    """The process's lock guards its state. The script's threads send only news that can't wait."""

    def __init__(
        self,
        process: ProbedProcess,
        checkpoints: CheckpointLog,
        describe_parts: Callable[[], Report],
    ) -> None:
        self._process = process
        self._checkpoints = checkpoints
        self._describe_parts = describe_parts
        self._sent = 0
        self.stacks_sent = process.mailbox.request().get("stacks", 0)  # the last capture answered
        self._sampler = TrainingThreadSampler()
        self._pace = Pace(monotonic())
        self._empty_loader = EmptyLoaderWatch()
        self._idleness = IdleReader()
        self._history_at = -HISTORY_REPEATED_S
        self._last_history: tuple[object, dict[str, Any] | None] = None, None
        self._gpus: list[str] = []
        self._versions: dict[str, str] = {}
        self._in_flight: tuple[object, int] = (None, 0)  # exception mark, collectives by then

    def moves(self, request: Request) -> bool:
        """Takes a sample in place of a heartbeat. False if one is due, or the rank has stopped."""
        process = self._process
        if self._pace.is_due(monotonic()):
            return False
        if not process.lock.acquire(False):
            return True
        try:
            now = monotonic()
            current = self._current_frames()
            training = self._training_thread(current, False)
            stepped = self._pace.has_stepped(process.progress.total)
            poll = not stepped or self._sampler.may_wait(current.get(training), bool(self._gpus))
            if process.finalizing:
                return True
            # Standing still outside torch, it makes no collective. A heartbeat reads any other's.
            in_torch = self._sampler.may_wait(current.get(training), cuda=False)
            is_still = now - self._sampler.moved_at > RESTING_S
            rests = is_still and not in_torch and not process.recorder.unfinished()
            self._sample(now, current, training, poll=poll, exact=False, rests=rests)
            waiting_s = process.recorder.waiting_s(now) if poll else None
            return self._pace.is_usual(now, waiting_s, request.get("usual_s", 0))
        finally:
            process.lock.release()

    def send(self) -> None:
        process = self._process
        # With a deadline, since the holder may be stuck in a driver call.
        if process.lock.acquire(timeout=2):
            try:
                if not process.finalizing or get_ident() != process.own_ident:
                    was_steady = self._pace.steady
                    process.mailbox.send(self._compose(monotonic(), process.mailbox.request()))
                    if was_steady and not self._pace.steady:
                        process.mailbox.alert()
            finally:
                process.lock.release()

    def _current_frames(self) -> dict[int, FrameType]:
        process = self._process
        current = frames.current()
        for ident in (process.own_ident, *files.testers):
            current.pop(ident, None)
        return current

    def _training_thread(self, current: dict[int, FrameType], shutting_down: bool) -> int:
        process = self._process
        if process.main in process.progress.stepping_threads:
            return process.main
        for ident, thread in frames.python_threads().items():
            if ident == process.main or ident not in current:
                continue
            if ident in process.progress.stepping_threads:
                return ident
            outlives_main = shutting_down and not thread.daemon and not process.ending.failed
            if outlives_main and not process.recorder.counters and not process.progress.steps:
                return ident  # the script's work may be yet to come
        return process.main

    def _sample(
        self,
        now: float,
        current: dict[int, FrameType],
        training: int,
        *,
        poll: bool,
        exact: bool,
        rests: bool = False,
    ) -> None:
        process = self._process
        recorder = process.recorder
        if poll and not rests and process.identity.distributed:
            process.guarded(lambda: recorder.poll(now), None)
        self._pace.note(now, process.progress.total, recorder.completed, polled=poll)
        if poll:
            self._sampler.sample(now, current, training, exact)
        else:  # it has taken a step
            self._sampler.moved_at = now
        pending = {backend for backend, _ in recorder.unfinished()} if poll else set()
        cuda = torch_api.cuda_initialized() and not process.identity.inherited_group
        self._sampler.count_waits(current.get(training), pending, cuda)

    def _compose(self, now: float, request: Request) -> Report:
        process = self._process
        stacks = request.get("stacks", 0)
        capture = stacks != self.stacks_sent
        self.stacks_sent = stacks
        asked = request.get("look", 0) if process.is_rank else 0
        detail = max(asked, DETAIL_THREADS if capture else 0)
        if get_ident() != process.own_ident:
            detail = 0
            process.identity.refresh()
        recorder = process.recorder
        distributed = process.identity.distributed
        current = self._current_frames()
        shutting_down = process.finalizing or ending.shutting_down(current.get(process.main))
        training = self._training_thread(current, shutting_down)
        is_over = process.finalizing or (shutting_down and training == process.main)
        if is_over and process.ended_at is None:
            process.ended_at = now
        idle = ""
        if detail:
            found = process.guarded(
                lambda: self._idleness.read(current, process.main, training), None
            )
            training, idle = found or (training, idle)
        gpus_and_versions = self._gpus_and_versions()
        self._sample(
            now, current, training, poll=True, exact=detail > 0 and training == process.main
        )
        waiting_s = recorder.waiting_s(now) if distributed else None
        routine = process.is_rank and get_ident() == process.own_ident and process.ended_at is None
        usual = self._pace.is_usual(now, waiting_s, request.get("usual_s", 0))
        self._pace.sent(now, usual=usual and routine and not (detail or process.pauses))
        self._note_in_flight(training)
        if process.ended_at is not None or (detail and now - self._sampler.moved_at > 0.5):
            self._checkpoints.follow_while_stopped()
        self._sent += 1
        report: Report = {
            "format": VERSION,
            "parent": os.getppid(),
            "job": process.mailbox.job,
            "probe_tid": process.own_tid,
            "at": now,
            "steady": self._pace.steady,
            "progress_at": self._pace.progress_at,
            "counted_at": process.progress.counted_at,
            "look": detail,
            "stacks": stacks,
            "steps": process.progress.steps,
            "stepped_at": process.progress.timer.stepped_at,
            "last_step_s": process.progress.timer.last_step_s,
            "loop": process.progress.timer.loop,
            "heartbeats": process.progress.heartbeats,
            "collectives": recorder.completed,
            "last_collective": recorder.latest,
            "exit_handler": origins.has_exit_handler and not process.finalizing,
            "modules": len(sys.modules),
            "samples": self._sampler.samples,
            "wait_samples": self._sampler.wait_samples,
            "loader_samples": self._sampler.loader_samples,
            "paused": process.pauses > 0,
            "held": process.is_held,
            "still_s": now - self._sampler.moved_at,
            "distributed": distributed,
            "saves": list(self._checkpoints.saves),
            "loads": self._checkpoints.loads,
            "restored": process.progress.restored,
        }
        for part in (process.identity.describe(), gpus_and_versions, self._describe_parts()):
            report.update(part)
        if detail:
            report.update(details.threads(current, training, recorder, report["still_s"], idle))
            if process.is_rank:
                final = bool(request.get("final"))
                report.update(self._rank_details(now, current, training, detail, final))
        else:
            stack = frames.stack(current.get(training), source=False)
            report["threads"] = [{"name": "MainThread", "training": True, "frames": stack}]
        if process.ended_at is not None:
            report.update(process.ending.describe(process.progress.total))
            report["ended_s"] = max(0.0, now - process.ended_at)
            report["environment"] = environment()
        if capture and process.is_rank:
            self._history_at = now
        if process.ended_at is not None or (detail and now - self._history_at < HISTORY_REPEATED_S):
            report["history"] = self._history()
        report["waiting_s"] = waiting_s
        report["unread"] = sorted(set(recorder.known.unread.values()))[:4]
        report["losses"] = process.losses
        report["error"] = process.error
        return report

    def _history(self) -> dict[str, Any] | None:
        """Reads the recorder again only if the rank has made another collective."""
        recorder = self._process.recorder
        if self._last_history[0] != recorder.counters:
            self._last_history = (
                dict(recorder.counters),
                self._process.guarded(recorder.history, None),
            )
        return self._last_history[1]

    def _note_in_flight(self, training: int) -> None:
        """Without an optimizer, an exception counts as handled once more collectives complete."""
        process = self._process
        mark = exceptions.mark(exceptions.in_flight(training))
        completed = process.recorder.completed or 0
        if mark != self._in_flight[0]:
            self._in_flight = mark, completed
        elif mark is not None and completed > self._in_flight[1] + CLEANUP_COLLECTIVES:
            process.ending.handled = mark

    def _gpus_and_versions(self) -> Report:
        process = self._process
        distributed = process.identity.distributed
        if "torch" not in self._versions and (
            process.progress.steps or distributed or process.ended_at
        ):
            self._versions = process.guarded(torch_api.versions, {"torch": "unknown"})
        cuda = torch_api.cuda_initialized() and not process.identity.inherited_group
        if cuda and not process.finalizing and (not self._gpus or self._sent % 16 == 0):
            # Ranks often leave a stray context on GPU 0; the optimizer knows which GPU is theirs.
            preferred = process.progress.devices if distributed else set()
            self._gpus = process.guarded(lambda: torch_api.gpu_uuids(preferred), self._gpus)
        return {"cuda": cuda, "gpu_uuids": self._gpus, "versions": self._versions}

    def _rank_details(
        self, now: float, current: dict[int, FrameType], training: int, detail: int, final: bool
    ) -> Report:
        process = self._process
        stack = list(frames.walk(current.get(training)))
        still_s = now - self._sampler.moved_at
        found: Report = {"environment": environment()}
        process.guarded(lambda: found.update(details.wait(stack, still_s)), None)
        progress = process.progress.total
        empty = process.guarded(lambda: self._empty_loader.sample(stack, progress), None)
        found["awaited"] = wait = empty or process.guarded(
            lambda: awaited.read(stack, still_s), None
        )
        if wait and (key := wait.pop("id", None)):
            others = [frame for ident, frame in current.items() if ident != training]
            wait["dead_thread"] = process.guarded(lambda: dead_threads.behind(key, others), None)
        if process.identity.distributed and still_s > 1:
            found["timeout_s"] = torch_api.group_timeout(None)
        if process.identity.distributed and detail >= DETAIL_OPS:
            found["groups"] = process.guarded(lambda: process.recorder.groups(now, still_s), None)
        error = exceptions.in_flight(training)
        handled = process.ending.handled
        if error is not None and (handled is None or exceptions.mark(error) != handled):
            found["failure"] = exceptions.failure(error, False, handled)
        if final:
            found["position"] = process.guarded(lambda: frames.position(stack), None)
        return found
