"""Samples one process, and writes its heartbeats in the detail that the watchdog asks for."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import files, frames, torch_api
from .hooks import dead_threads, ending, origins
from .identity import environment
from .pace import Pace
from .protocol import VERSION, Request
from .stacks import awaited, details, exceptions
from .stacks.empty_loader import EmptyLoaderWatch
from .stacks.idle import IdleReader
from .stacks.thread_sampler import TrainingThreadSampler

if TYPE_CHECKING:
    from .probe import Probe

CLEANUP_COLLECTIVES = 2  # an exception handler may run this many just to clean up
DETAIL_THREADS, DETAIL_OPS = 1, 2


class HeartbeatWriter:
    """It works under the probe's lock: on the probe's thread, or on the script's for news that
    can't wait."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._sent = probe, 0
        self.stacks_sent = probe.mailbox.request().get("stacks", 0)  # the last capture answered
        self._sampler = TrainingThreadSampler()
        self._pace = Pace(monotonic())
        self._empty_loader = EmptyLoaderWatch()
        self._idleness = IdleReader()
        self._gpus: list[str] = []
        self._versions: dict[str, str] = {}
        self._in_flight: tuple[object, int] = (None, 0)  # exception mark, collectives by then

    def moves(self, request: Request) -> bool:
        """Takes a sample in place of a heartbeat. False if one is due, or the rank has stopped."""
        probe = self._probe
        if self._pace.is_due(monotonic()):
            return False
        if not probe.lock.acquire(False):
            return True
        try:
            now, current = monotonic(), self._current_frames()
            training = self._training_thread(current, False)
            stepped = self._pace.has_stepped(probe.steps + probe.heartbeats)
            poll = not stepped or self._sampler.may_wait(current.get(training), bool(self._gpus))
            if probe.finalizing:
                return True
            self._sample(now, current, training, poll=poll, exact=False)
            waiting_s = probe.recorder.waiting_s(now) if poll else None
            return self._pace.is_usual(now, waiting_s, request.get("usual_s", 0))
        finally:
            probe.lock.release()

    def send(self) -> None:
        probe = self._probe
        # With a deadline, since the holder may be stuck in a driver call.
        if probe.lock.acquire(timeout=2):
            try:
                if not probe.finalizing or get_ident() != probe.own_ident:
                    was_steady = self._pace.steady
                    probe.mailbox.send(self._compose(monotonic(), probe.mailbox.request()))
                    if was_steady and not self._pace.steady:
                        probe.mailbox.alert()
            finally:
                probe.lock.release()

    def _current_frames(self) -> dict[int, FrameType]:
        probe = self._probe
        current = frames.current()
        for ident in (probe.own_ident, *files.testers):
            current.pop(ident, None)
        return current

    def _training_thread(self, current: dict[int, FrameType], shutting_down: bool) -> int:
        probe = self._probe
        if probe.main in probe.stepping_threads:
            return probe.main
        for ident, thread in frames.python_threads().items():
            if ident == probe.main or ident not in current:
                continue
            if ident in probe.stepping_threads:
                return ident
            outlives_main = shutting_down and not thread.daemon and not probe.ending.failed
            if outlives_main and not probe.recorder.counters and not probe.steps:
                return ident  # the script's work may be yet to come
        return probe.main

    def _sample(
        self, now: float, current: dict[int, FrameType], training: int, *, poll: bool, exact: bool
    ) -> None:
        probe = self._probe
        recorder = probe.recorder
        if poll and probe.identity.distributed:
            probe.guarded(lambda: recorder.poll(now), None)
        self._pace.note(now, probe.steps + probe.heartbeats, recorder.completed, polled=poll)
        if poll:
            self._sampler.sample(now, current, training, exact)
        else:  # it has taken a step
            self._sampler.moved_at = now
        pending = {backend for backend, _ in recorder.unfinished()} if poll else set()
        cuda = torch_api.cuda_initialized() and not probe.identity.inherited_group
        self._sampler.count_waits(current.get(training), pending, cuda)

    def _compose(self, now: float, request: Request) -> dict[str, Any]:
        probe = self._probe
        stacks = request.get("stacks", 0)
        capture, self.stacks_sent = stacks != self.stacks_sent, stacks
        asked = request.get("look", 0) if probe.is_rank else 0
        detail = max(asked, DETAIL_THREADS if capture else 0)
        if get_ident() != probe.own_ident:
            detail = 0
            probe.identity.refresh()
        recorder, distributed = probe.recorder, probe.identity.distributed
        current = self._current_frames()
        shutting_down = probe.finalizing or ending.shutting_down(current.get(probe.main))
        training = self._training_thread(current, shutting_down)
        if shutting_down and training == probe.main and probe.ended_at is None:
            probe.ended_at = now
        idle = ""
        if detail:
            found = probe.guarded(lambda: self._idleness.read(current, probe.main, training), None)
            training, idle = found or (training, idle)
        gpus_and_versions = self._gpus_and_versions()
        self._sample(now, current, training, poll=True, exact=detail > 0 and training == probe.main)
        waiting_s = recorder.waiting_s(now) if distributed else None
        routine = probe.is_rank and get_ident() == probe.own_ident and probe.ended_at is None
        usual = self._pace.is_usual(now, waiting_s, request.get("usual_s", 0))
        self._pace.sent(now, usual=usual and routine and not (detail or probe.pauses))
        self._note_in_flight(training)
        if probe.ended_at is not None or (detail and now - self._sampler.moved_at > 0.5):
            probe.checkpoints.follow_while_stopped()
        self._sent += 1
        report = {
            **probe.identity.describe(),
            **gpus_and_versions,
            "format": VERSION,
            "namespace": probe.mailbox.namespace,
            "parent": os.getppid(),
            "job": probe.job,
            "probe_tid": probe.own_tid,
            "at": now,
            "steady": self._pace.steady,
            "progress_at": self._pace.progress_at,
            "counted_at": probe.counted_at,
            "look": detail,
            "stacks": stacks,
            "steps": probe.steps,
            "stepped_at": probe.step_timer.stepped_at,
            "last_step_s": probe.step_timer.last_step_s,
            "loop": probe.step_timer.loop,
            "heartbeats": probe.heartbeats,
            "collectives": recorder.completed,
            "last_collective": recorder.latest,
            "exit_handler": origins.has_exit_handler and not probe.finalizing,
            "modules": len(sys.modules),
            "samples": self._sampler.samples,
            "wait_samples": self._sampler.wait_samples,
            "loader_samples": self._sampler.loader_samples,
            "paused": probe.pauses > 0,
            "still_s": now - self._sampler.moved_at,
            "distributed": distributed,
            "saves": list(probe.checkpoints.saves),
            "loads": probe.checkpoints.loads,
            "restored": probe.restored,
            "about_to_save": probe.warned,
            "weights": probe.weights.describe(probe.ended_at is not None),
            "rescue": probe.recovery.describe() if probe.recovery else None,
        }
        if detail:
            report.update(details.threads(current, training, recorder, report["still_s"], idle))
            if probe.is_rank:
                final = bool(request.get("final"))
                report.update(self._rank_details(now, current, training, detail, final))
        else:
            stack = frames.stack(current.get(training), source=False)
            report["threads"] = [{"name": "MainThread", "training": True, "frames": stack}]
        if probe.ended_at is not None:
            report.update(probe.ending.describe(probe.steps + probe.heartbeats))
            report.update(ended_s=max(0.0, now - probe.ended_at), environment=environment())
        report["waiting_s"] = waiting_s
        report["unread"] = sorted(set(recorder.known.unread.values()))[:4]
        report["losses"] = probe.losses
        report["error"] = probe.error or probe.weights.error
        return report

    def _note_in_flight(self, training: int) -> None:
        """Without an optimizer, an exception counts as handled once more collectives complete."""
        probe = self._probe
        mark = exceptions.mark(exceptions.in_flight(training))
        completed = probe.recorder.completed or 0
        if mark != self._in_flight[0]:
            self._in_flight = mark, completed
        elif mark is not None and completed > self._in_flight[1] + CLEANUP_COLLECTIVES:
            probe.ending.handled = mark

    def _gpus_and_versions(self) -> dict[str, Any]:
        probe = self._probe
        distributed = probe.identity.distributed
        if "torch" not in self._versions and (probe.steps or distributed or probe.ended_at):
            self._versions = probe.guarded(torch_api.versions, {"torch": "unknown"})
        cuda = torch_api.cuda_initialized() and not probe.identity.inherited_group
        if cuda and not probe.finalizing and (not self._gpus or self._sent % 16 == 0):
            # Ranks often leave a stray context on GPU 0; the optimizer knows which GPU is theirs.
            preferred = probe.devices if distributed else set()
            self._gpus = probe.guarded(lambda: torch_api.gpu_uuids(preferred), self._gpus)
        return {"cuda": cuda, "gpu_uuids": self._gpus, "versions": self._versions}

    def _rank_details(
        self, now: float, current: dict[int, FrameType], training: int, detail: int, final: bool
    ) -> dict[str, Any]:
        probe = self._probe
        stack, still_s = list(frames.walk(current.get(training))), now - self._sampler.moved_at
        found: dict[str, Any] = {"environment": environment()}
        probe.guarded(lambda: found.update(details.wait(stack, still_s)), None)
        progress = probe.steps + probe.heartbeats
        empty = probe.guarded(lambda: self._empty_loader.sample(stack, progress), None)
        found["awaited"] = wait = empty or probe.guarded(lambda: awaited.read(stack, still_s), None)
        if wait and (key := wait.pop("id", None)):
            others = [frame for ident, frame in current.items() if ident != training]
            wait["dead_thread"] = probe.guarded(lambda: dead_threads.behind(key, others), None)
        if probe.identity.distributed and still_s > 1:
            found["timeout_s"] = torch_api.group_timeout(None)
        if probe.identity.distributed and detail >= DETAIL_OPS:
            found["groups"] = probe.guarded(lambda: probe.recorder.groups(now, still_s), None)
        error, handled = exceptions.in_flight(training), probe.ending.handled
        if error is not None and (handled is None or exceptions.mark(error) != handled):
            found["failure"] = exceptions.failure(error, False, handled)
        if final:
            found["position"] = probe.guarded(lambda: frames.position(stack), None)
        return found
