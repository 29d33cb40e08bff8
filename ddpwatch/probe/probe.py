"""The thread that reports on one process, and the few hooks that feed it."""

from __future__ import annotations

import atexit
import contextlib
import errno
import faulthandler
import os
import signal
import sys
import threading

# Bound now: gevent and eventlet later replace these in their modules with greenlets' own.
from _thread import RLock, get_ident, get_native_id, start_new_thread
from time import monotonic, sleep
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from . import alarms, awaited, details, ending, exceptions, files, frames, libc, origins, torch_api
from .checkpoints import CheckpointLog
from .empty_loader import EmptyLoaderWatch
from .graphs import Graphs
from .identity import RankIdentity, environment
from .idle import IdleReader
from .mailbox import Mailbox
from .pace import Pace
from .recorder import Recorder
from .step_timer import StepTimer
from .thread_sampler import TrainingThreadSampler
from .weights.checks import WeightChecks

if TYPE_CHECKING:
    from .rescue.rescuer import Rescuer

FORMAT = 1
WATCHDOG_REPLY_S = 2.0
RANK_PERIOD_S, OTHER_PERIOD_S = 0.25, 0.5
FEW_RANKS = 4
REANNOUNCE_S = 5.0
CLEANUP_COLLECTIVES = 2  # an exception handler may run this many just to clean up
DETAIL_THREADS, DETAIL_OPS = 1, 2
_FORKS_FOR_TORCH = ("torch/utils/data/dataloader.py", "torch/multiprocessing/spawn.py")

T = TypeVar("T")


class Probe:
    """One per process. Its hooks run on the script's threads and never raise into them; its own
    thread writes the heartbeats. A rank's child gets no such thread until it shows that it may
    train, since only a single-threaded process can enter a user namespace.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._graphs, self._compiled = Graphs(), torch_api.CompiledSteps()
        self._checkpoints = CheckpointLog(lambda: self.steps + self.heartbeats, self._before_save)
        self._rescuer: Rescuer | None = None
        self._weights = WeightChecks(self)
        self._pending_hooks: list[Callable[[], bool]] = [
            lambda: torch_api.hook_optimizers(
                self._weights.before_step, self._stepped, self._compiled
            ),
            self._weights.hook_wrappers,
            self._weights.hook_scalers,
            lambda: torch_api.hook_worlds(self._world_begins),
            lambda: self._graphs.install(self.heartbeat),
            self._checkpoints.hook,
        ]
        self._owns_faulthandler = not faulthandler.is_enabled()
        self._stack_fd: int | None = None
        self._forked = False
        self._job: str | None = None
        self._torchrun = torch_api.is_torchrun()
        self._reset()

    def _reset(self) -> None:
        self._mailbox = Mailbox(self._folder)
        self._lock = RLock()
        self._main = get_ident()
        self._recorder = Recorder(self._graphs)
        self._sampler = TrainingThreadSampler()
        self._pace = Pace(monotonic())
        self._counted_at: float | None = None
        self._served: dict[str, Any] = {}  # the last request that was acted on
        self._step_timer = StepTimer()
        self._empty_loader = EmptyLoaderWatch()
        self._idleness = IdleReader()
        self._identity = RankIdentity(self._main, self._forked, self._torchrun)
        self._stepping_threads: set[int] = set()
        self._devices: set[int] = set()
        self._gpus: list[str] = []
        self._gpu_log = ""
        self._shutdown: Any = None
        self._versions: dict[str, str] = {}
        self.steps = self.heartbeats = self._pauses = self._sent = 0
        self._ended_at: float | None = None
        self._ending = ending.Ending()
        self._in_flight: tuple[object, int] = (None, 0)  # exception mark, collectives by then
        self._announced: object = None
        self._stacks_sent = self._mailbox.request().get("stacks", 0)
        self._watcher = self._own_ident = self._own_tid = 0
        self._started = self._is_rank = self._finalizing = self._compiled.taken = False
        self._period_s = OTHER_PERIOD_S
        self._error: str | None = None
        self.has_compiled_steps = self._restored = self._warned = False
        self._checkpoints.saves.clear()
        self._weights.reset()

    # Hooks, which run in the script's threads

    def install(self) -> None:
        if self._mailbox.has_sidecar:
            self._mailbox.set_variables()
            self._job = frames.text(os.environ["DDPWATCH_JOB"])
        # Now, so that a runtime that handles SIGSEGV itself, such as a JVM, comes after us.
        self._stack_fd = self._mailbox.open_stack_file(self._owns_faulthandler)
        sys.meta_path.insert(0, self)
        self.find_spec("")
        sys.exit = ending.NotingExit(self._note_exit)
        origins.note_starts()
        alarms.note_alarms(self._alarm_set)
        atexit.register(self._at_exit)
        origins.note_exit_handlers()
        # Runs before Python joins the script's threads, and in forked children, which skip atexit.
        getattr(threading, "_register_atexit", id)(self._script_ended)
        os.register_at_fork(after_in_child=self._after_fork)
        if torch_api.imported() or not self._mailbox.is_helper():
            self._start()
        else:
            self._allow_tracer(self._mailbox.request())

    def _start(self) -> None:
        if not self._started:
            self._started = True
            with contextlib.suppress(RuntimeError):  # at exit, or at the limit of threads
                start_new_thread(self._run, ())  # unlisted, so no script waits to join it

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """Finds nothing, but gets a turn on the importing thread, where adding a hook is safe."""
        if name == "torch":
            self._start()
        if self._pending_hooks and torch_api.imported():
            due, self._pending_hooks = self._pending_hooks, []  # so no other thread adds one again
            self._pending_hooks += [hook for hook in due if not self._try(hook, True)]

    def invalidate_caches(self) -> None:
        """importlib calls this on every finder."""

    def _world_begins(self) -> None:
        self._recorder.begin_world()
        self._start()

    def heartbeat(self) -> None:
        self.heartbeats += 1
        self._counted_at = monotonic()
        self._ending.handled = exceptions.mark(sys.exc_info()[1])
        self._start()

    def _stepped(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        self.steps += 1
        self._counted_at = monotonic()
        self._step_timer.note(optimizer)
        self._ending.handled = exceptions.mark(sys.exc_info()[1])
        if self.steps < 8 or not self.steps & 63:
            self._start()
            self._stepping_threads.add(get_ident())
            if self.steps < 8:
                found = self._try(lambda: torch_api.optimizer_devices(optimizer), self._devices)
                self._devices = self._devices | found
            if self.steps == 1:
                self._restored = self._try(lambda: torch_api.steps_of(optimizer), 0) > 1
            if self.steps == 2:
                self._try(self._check_recorders, None)
            request = self._mailbox.request()
            self._try(lambda: self._weights.configure(request.get("weights")), None)
            if request.get("rescue", {}).get("dir_given"):
                self._try(self._start_rescuer, None)
        self._weights.after_step(optimizer)
        if self._checkpoints.unsettled:
            with contextlib.suppress(OSError, IndexError):
                self._checkpoints.follow_rename()
        if self._rescuer:
            self._rescuer.after_step(optimizer)

    def _start_rescuer(self) -> Rescuer:
        if self._rescuer is None:
            from .rescue.rescuer import Rescuer

            settings = self._mailbox.request().get("rescue", {})
            self._rescuer = Rescuer(self, settings, os.path.join(self._folder, "rescue"))
        return self._rescuer

    def resume(self, step: int, objects: dict[str, Any]) -> int:
        self._start()
        self._await_request(lambda request: "rescue" in request)  # a sidecar may be starting
        return self._start_rescuer().resume(step, objects)

    def _await_request(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        deadline = monotonic() + WATCHDOG_REPLY_S
        while not wanted(self._mailbox.request()) and monotonic() < deadline:
            sleep(0.02)

    def _before_save(self, path: str) -> None:
        """After a restart, lets the watchdog warn before the last attempt's checkpoint is lost."""
        at_risk = self._mailbox.request().get("at_risk")
        if at_risk and not self._warned and (self.steps or path in at_risk):
            self._warned = True
            self.report_now()
            self._await_request(lambda request: not request.get("at_risk"))

    def report_now(self) -> None:
        self._try(self._send_heartbeat, None)

    def unsound(self) -> str | None:
        """Why the watchdog takes this job's weights for ruined."""
        return self._mailbox.request().get("unsound")

    @property
    def captures_graph(self) -> bool:
        return self._graphs.capturing

    def _check_recorders(self) -> None:
        """Run in a step, since a short job may destroy its groups before our thread sees them."""
        if self._lock.acquire(timeout=0.1):
            try:
                self._identity.refresh()
                if self._identity.distributed:
                    self._recorder.poll(monotonic())
                    if torch_api.release() > torch_api.NEWEST_TESTED:
                        self._recorder.check_entries()
            finally:
                self._lock.release()

    def _alarm_set(self) -> None:
        if self._forked:  # it may have no thread of ours, which could be asked
            with contextlib.suppress(OSError):
                self._mailbox.mark_alarm()

    def _note_exit(self, status: object) -> None:
        if get_ident() == self._main:
            self._try(self._identity.refresh, None)
            self._try(lambda: self._ending.note_exit(status, self.steps + self.heartbeats), None)
            if status and (rescuer := self._rescuer):
                self._try(lambda: rescuer.note_failure(sys.exc_info()[1]), None)

    def _script_ended(self) -> None:
        if self._main in self._stepping_threads and not self._finalizing:
            self._weights.at_exit()
        if self._is_rank or not self._forked or self._may_train():
            self.report_now()
        if (rescuer := self._rescuer) and (
            self._ending.failed or self._finalizing or self._main in self._stepping_threads
        ):
            self._try(lambda: rescuer.at_exit(self._ending.failed), None)

    def _at_exit(self) -> None:
        self._ended_at = self._ended_at or monotonic()
        self._finalizing = True
        self._script_ended()
        if self._shutdown:
            self._shutdown.at_exit()

    def _after_fork(self) -> None:
        with contextlib.suppress(Exception):
            self._forked = True
            if self._rescuer:
                self._rescuer.disown()
                self._rescuer = None
            self._reset()
            if self._stack_fd is not None:  # a child's crash is not its parent's
                self._mailbox.disown(self._stack_fd)
                self._stack_fd = None
            self._allow_tracer(self._mailbox.request())
            callers = frames.walk(sys._getframe())
            if any(frame.f_code.co_filename.endswith(_FORKS_FOR_TORCH) for frame in callers):
                self._start()
            else:
                self._stack_fd = self._mailbox.open_stack_file(self._owns_faulthandler)

    def pause(self, change: int) -> None:
        self._start()
        with self._lock:
            self._pauses = max(0, self._pauses + change)
            self._try(self._send_heartbeat, None)  # now: the paused block may never release the GIL

    # The thread

    def _try(self, action: Callable[[], T], otherwise: T) -> T:
        try:
            return action()
        except Exception as error:
            # A full disk is an error only under a sidecar; otherwise the watchdog moves the folder.
            if getattr(error, "errno", None) != errno.ENOSPC or self._mailbox.has_sidecar:
                self._error = frames.text(repr(error))
            return otherwise

    def _run(self) -> None:
        # A signal taken by this thread would not interrupt the script's blocking calls.
        fatal = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, set(signal.valid_signals()) - fatal)
        self._own_ident, self._own_tid = get_ident(), get_native_id()
        files.guarded_thread = self._own_ident
        libc.name_thread()
        if self._forked:
            sleep(0.05)  # most forks exec or exit sooner
        while not self._finalizing:
            self._try(self._tick, None)
            # Uneven, so that samples don't fall at the same point of every step.
            sleep(self._period_s * (0.8 + 0.4 * (monotonic() * 7919 % 1)))

    def _allow_tracer(self, request: dict[str, Any]) -> None:
        ours = request.get("namespace") == self._mailbox.namespace
        if ours and request["watcher"] != self._watcher:
            self._watcher = request["watcher"]
            libc.allow_tracer(self._watcher)

    def _tick(self) -> None:
        request = self._mailbox.request()
        if self._mailbox.has_sidecar:
            self._serve_sidecar(request)
        if self._compiled.taken:  # at least one, inside a compiled graph
            self._compiled.taken, self.has_compiled_steps = False, True
            self.steps += 1
            self._counted_at = monotonic()
        if self._rescuer:
            self._rescuer.poll(request.get("rescue", {}), self._mailbox.name)
        if (
            request is not self._served
            or self._pace.is_due(monotonic())
            or not self._moves(request)
        ):
            self._served = request
            self._serve(request)

    def _moves(self, request: dict[str, Any]) -> bool:
        """Between two heartbeats: takes a sample, and says whether all is as usual."""
        if not self._lock.acquire(False):
            return True
        try:
            now, current = monotonic(), self._current_frames()
            training = self._training_thread(current, False)
            stepped = self._pace.has_stepped(self.steps + self.heartbeats)
            poll = not stepped or self._sampler.may_wait(current.get(training), bool(self._gpus))
            if self._finalizing:
                return True
            self._sample(now, current, training, poll=poll, exact=False)
            waiting_s = self._recorder.waiting_s(now) if poll else None
            return self._pace.is_usual(now, waiting_s, request.get("usual_s", 0))
        finally:
            self._lock.release()

    def _current_frames(self) -> dict[int, FrameType]:
        current = frames.current()
        for ident in (self._own_ident, *files.testers):
            current.pop(ident, None)
        return current

    def _sample(
        self, now: float, current: dict[int, FrameType], training: int, *, poll: bool, exact: bool
    ) -> None:
        recorder = self._recorder
        if poll and self._identity.distributed:
            self._try(lambda: recorder.poll(now), None)
        self._pace.note(now, self.steps + self.heartbeats, recorder.completed, polled=poll)
        if poll:
            self._sampler.sample(now, current, training, exact)
        else:  # it has taken a step
            self._sampler.moved_at = now
        pending = {backend for backend, _ in recorder.unfinished()} if poll else set()
        cuda = torch_api.cuda_initialized() and not self._identity.inherited_group
        self._sampler.count_waits(current.get(training), pending, cuda)

    def _serve(self, request: dict[str, Any]) -> None:
        self._allow_tracer(request)
        self._is_rank = self._mailbox.name in request.get("ranks", ())
        # Each heartbeat costs CPU, so on a node with many ranks they are rarer until a stall.
        slowdown = 1 if request.get("look") else max(1, len(request.get("ranks", ())) / FEW_RANKS)
        self._period_s = min(OTHER_PERIOD_S, RANK_PERIOD_S * slowdown if self._is_rank else 1)
        if self._is_rank and self._stack_fd is None:
            self._stack_fd = self._mailbox.open_stack_file(self._owns_faulthandler)
        self._identity.refresh()
        self._weights.configure(request.get("weights"))
        if torch_api.imported():
            self._checkpoints.hook()  # for a library that was the last to be imported
        # Announce repeatedly to a sidecar: it may start late, and the shared folder may be wiped.
        interval = monotonic() // REANNOUNCE_S if self._mailbox.has_sidecar else 0
        described = None if self._is_rank else self._identity.describe()
        identity = (described, self.steps + self.heartbeats > 0, interval)
        changed = identity != self._announced and (not self._forked or self._may_train())
        if self._is_rank or changed or request.get("stacks", 0) != self._stacks_sent:
            self._send_heartbeat()
            self._announced = identity

    def _serve_sidecar(self, request: dict[str, Any]) -> None:
        host, log = request.get("gpu_sampler") or ("", "")
        if host == self._mailbox.name and log != self._gpu_log:
            from . import gpu_helper

            self._gpu_log = log
            gpu_helper.start(self._folder, host, os.path.basename(log))
        if self._mailbox.name in request.get("deputies", ()):
            from . import sidecar_proxy

            if request.get("ending"):
                trains = bool(self._may_train() or self.heartbeats)
                self._shutdown = self._shutdown or sidecar_proxy.TrainerShutdown(request, trains)
                self._shutdown.poll(request)
            if request.get("look"):
                copies = sidecar_proxy.relay(request["ranks"])
                with self._lock:
                    self._mailbox.send(copies, ".proc")

    def _may_train(self) -> bool:
        """Whether a forked child is more than a loader worker or the like."""
        return bool(self._identity.claim or self.steps)

    def _training_thread(self, current: dict[int, FrameType], shutting_down: bool) -> int:
        if self._main in self._stepping_threads:
            return self._main
        for ident, thread in frames.python_threads().items():
            if ident == self._main or ident not in current:
                continue
            if ident in self._stepping_threads:
                return ident
            outlives_main = shutting_down and not thread.daemon and not self._ending.failed
            if outlives_main and not self._recorder.counters and not self.steps:
                return ident  # the script's work may be yet to come
        return self._main

    def _send_heartbeat(self) -> None:
        # With a deadline, since the holder may be stuck in a driver call.
        if self._lock.acquire(timeout=2):
            try:
                if not self._finalizing or get_ident() != self._own_ident:
                    was_steady = self._pace.steady
                    self._mailbox.send(self._compose(monotonic(), self._mailbox.request()))
                    if was_steady and not self._pace.steady:
                        self._mailbox.alert()
            finally:
                self._lock.release()

    def _compose(self, now: float, request: dict[str, Any]) -> dict[str, Any]:
        stacks = request.get("stacks", 0)
        capture, self._stacks_sent = stacks != self._stacks_sent, stacks
        asked = request.get("look", 0) if self._is_rank else 0
        detail = max(asked, DETAIL_THREADS if capture else 0)
        if get_ident() != self._own_ident:
            detail = 0
            self._identity.refresh()
        recorder, distributed = self._recorder, self._identity.distributed
        current = self._current_frames()
        shutting_down = self._finalizing or ending.shutting_down(current.get(self._main))
        training = self._training_thread(current, shutting_down)
        if shutting_down and training == self._main and self._ended_at is None:
            self._ended_at = now
        idle = ""
        if detail:
            found = self._try(lambda: self._idleness.read(current, self._main, training), None)
            training, idle = found or (training, idle)
        gpus_and_versions = self._gpus_and_versions()
        self._sample(now, current, training, poll=True, exact=detail > 0 and training == self._main)
        waiting_s = recorder.waiting_s(now) if distributed else None
        routine = self._is_rank and get_ident() == self._own_ident and self._ended_at is None
        usual = self._pace.is_usual(now, waiting_s, request.get("usual_s", 0))
        self._pace.sent(now, usual=usual and routine and not (detail or self._pauses))
        self._note_in_flight(training)
        self._sent += 1
        report = {
            **self._identity.describe(),
            **gpus_and_versions,
            "format": FORMAT,
            "namespace": self._mailbox.namespace,
            "parent": os.getppid(),
            "job": self._job,
            "probe_tid": self._own_tid,
            "at": now,
            "steady": self._pace.steady,
            "progress_at": self._pace.progress_at,
            "counted_at": self._counted_at,
            "look": detail,
            "stacks": stacks,
            "steps": self.steps,
            "stepped_at": self._step_timer.stepped_at,
            "last_step_s": self._step_timer.last_step_s,
            "loop": self._step_timer.loop,
            "heartbeats": self.heartbeats,
            "collectives": recorder.completed,
            "last_collective": recorder.latest,
            "exit_handler": origins.has_exit_handler and not self._finalizing,
            "modules": len(sys.modules),
            "samples": self._sampler.samples,
            "wait_samples": self._sampler.wait_samples,
            "loader_samples": self._sampler.loader_samples,
            "paused": self._pauses > 0,
            "still_s": now - self._sampler.moved_at,
            "distributed": distributed,
            "saves": list(self._checkpoints.saves),
            "loads": self._checkpoints.loads,
            "restored": self._restored,
            "about_to_save": self._warned,
            "weights": self._weights.describe(self._ended_at is not None),
            "rescue": self._rescuer.describe() if self._rescuer else None,
        }
        if detail:
            report.update(details.threads(current, training, recorder, report["still_s"], idle))
            if self._is_rank:
                frame, final = current.get(training), bool(request.get("final"))
                report.update(self._rank_details(now, frame, training, detail, final))
        else:
            stack = frames.stack(current.get(training), source=False)
            report["threads"] = [{"name": "MainThread", "training": True, "frames": stack}]
        if self._ended_at is not None:
            report.update(self._ending.describe(self.steps + self.heartbeats))
            report.update(ended_s=max(0.0, now - self._ended_at), environment=environment())
        report["waiting_s"] = waiting_s
        report["unread"] = sorted(set(recorder.known.unread.values()))[:4]
        report["error"] = self._error or self._weights.error
        return report

    def _note_in_flight(self, training: int) -> None:
        """Without an optimizer, an exception counts as handled once more collectives complete."""
        mark = exceptions.mark(exceptions.in_flight(training))
        completed = self._recorder.completed or 0
        if mark != self._in_flight[0]:
            self._in_flight = mark, completed
        elif mark is not None and completed > self._in_flight[1] + CLEANUP_COLLECTIVES:
            self._ending.handled = mark

    def _gpus_and_versions(self) -> dict[str, Any]:
        distributed = self._identity.distributed
        if "torch" not in self._versions and (self.steps or distributed or self._ended_at):
            self._versions = self._try(torch_api.versions, {"torch": "unknown"})
        cuda = torch_api.cuda_initialized() and not self._identity.inherited_group
        if cuda and not self._finalizing and (not self._gpus or self._sent % 16 == 0):
            # Ranks often leave a stray context on GPU 0; the optimizer knows which GPU is theirs.
            preferred = self._devices if distributed else set()
            self._gpus = self._try(lambda: torch_api.gpu_uuids(preferred), self._gpus)
        return {"cuda": cuda, "gpu_uuids": self._gpus, "versions": self._versions}

    def _rank_details(
        self, now: float, frame: FrameType | None, training: int, detail: int, final: bool
    ) -> dict[str, Any]:
        stack, still_s = list(frames.walk(frame)), now - self._sampler.moved_at
        found: dict[str, Any] = {"environment": environment()}
        self._try(lambda: found.update(details.wait(stack, still_s)), None)
        progress = self.steps + self.heartbeats
        empty = self._try(lambda: self._empty_loader.sample(stack, progress), None)
        found["awaited"] = empty or self._try(lambda: awaited.read(stack, still_s), None)
        if self._identity.distributed and still_s > 1:
            found["timeout_s"] = torch_api.group_timeout(None)
        if self._identity.distributed and detail >= DETAIL_OPS:
            found["groups"] = self._try(lambda: self._recorder.groups(now, still_s), None)
        error, handled = exceptions.in_flight(training), self._ending.handled
        if error is not None and (handled is None or exceptions.mark(error) != handled):
            found["failure"] = exceptions.failure(error, False, handled)
        if final:
            found["position"] = self._try(lambda: frames.position(stack), None)
        return found
