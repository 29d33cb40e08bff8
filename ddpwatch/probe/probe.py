"""The thread that reports on one process, and the few hooks that feed it."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import os
import signal
import sys

# Bound now: gevent and eventlet later replace these in their modules with greenlets' own.
from _thread import RLock, get_ident, get_native_id, start_new_thread
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from . import changes, files, frames, torch_api, trainers
from .heartbeat_writer import HeartbeatWriter
from .hooks import dead_threads, ending, origins, reads
from .hooks.checkpoints import CheckpointLog
from .hooks.graphs import Graphs
from .identity import RankIdentity
from .mailbox import Mailbox
from .protocol import Request
from .recorder.reader import Recorder
from .recorder.server import RecorderServer
from .stacks import exceptions, source
from .step_timer import StepTimer
from .system import libc
from .weights.checks import WeightChecks

if TYPE_CHECKING:
    from .snapshots.recovery import Recovery

WATCHDOG_REPLY_S, COPY_LIMIT_S = 2.0, 600.0
RANK_PERIOD_S, OTHER_PERIOD_S = 0.25, 0.5
FEW_RANKS = 4
REANNOUNCE_S = 5.0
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
        self.checkpoints = CheckpointLog(lambda: self.steps + self.heartbeats, self._before_save)
        self.recovery: Recovery | None = None
        self.weights = WeightChecks(self)
        self._owns_faulthandler = not faulthandler.is_enabled()
        self._stack_fd: int | None = None
        self._forked = False
        self.job: str | None = None
        self.losses: list[str] = []  # from the hooks that this torch has no place for
        self._torchrun = torch_api.is_torchrun()
        self._reset()
        self._installer = changes.Installer(self._listeners(), self.guarded)

    def _listeners(self) -> changes.Listeners:
        notes_reads = self.mailbox.request().get("rescue", {}).get("notes_reads", False)
        return changes.Listeners(
            weights=self.weights,
            checkpoints=self.checkpoints,
            graphs=self._graphs,
            compiled=self._compiled,
            notes_reads=notes_reads and not self._torchrun,
            stepped=self._stepped,
            scaler_updates=self._before_scaler_update,
            world_begins=self._world_begins,
            graph_replayed=self.heartbeat,
            capture_begins=self._capture_begins,
            exit_called=self._note_exit,
            alarm_set=self._alarm_set,
            script_ended=self._script_ended,
            process_exits=self._at_exit,
            forked=self._after_fork,
        )

    def _reset(self) -> None:
        self.mailbox = Mailbox(self._folder)
        self.lock = RLock()
        self.main = get_ident()
        self.recorder = Recorder(self._graphs)
        self._server = RecorderServer(self.mailbox, self.recorder, self._graphs)
        self.counted_at: float | None = None
        self._served: Request = {}  # the last request that was acted on
        self.step_timer = StepTimer()
        self.identity = RankIdentity(self.main, self._forked, self._torchrun)
        self.stepping_threads: set[int] = set()
        self.devices: set[int] = set()
        self._gpu_log = ""
        self._shutdown: Any = None
        self.steps = self.heartbeats = self.pauses = 0
        self.ended_at: float | None = None
        self.ending = ending.Ending()
        self._announced: object = None
        self._writer = HeartbeatWriter(self)
        self._watcher = self.own_ident = self.own_tid = 0
        self._started = self.is_rank = self.finalizing = self._compiled.taken = False
        self._period_s = OTHER_PERIOD_S
        self.error: str | None = None
        self.has_compiled_steps = self.restored = self.warned = self._exited_in_loop = False
        self.checkpoints.saves.clear()
        self.weights.reset()
        dead_threads.forget()

    # Hooks, which run in the script's threads

    def install(self) -> None:
        if self.mailbox.has_sidecar:
            self.mailbox.set_variables()
            self.job = frames.text(os.environ["DDPWATCH_JOB"])
        # Now, so that a runtime that handles SIGSEGV itself, such as a JVM, comes after us.
        self._stack_fd = self.mailbox.open_stack_file(self._owns_faulthandler)
        with contextlib.suppress(OSError):
            reads.first_folder = os.getcwd()
        self._installer.install()
        sys.meta_path.insert(0, self)
        if self._adapts_trainers():
            for name in trainers.ADAPTERS.keys() & sys.modules.keys():
                trainers.wrap(sys.modules[name], self.named_recovery)
        if torch_api.imported() or not self.mailbox.is_helper():
            self._start()
        else:
            self._allow_tracer(self.mailbox.request())

    def _start(self) -> None:
        if not self._started:
            self._started = True
            with contextlib.suppress(RuntimeError):  # at exit, or at the limit of threads
                start_new_thread(self._run, ())  # unlisted, so no script waits to join it

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        """Gets a turn on the importing thread, where adding a hook is safe."""
        if name == "torch":
            self._start()
        if torch_api.imported():
            self._installer.install()
        if name in trainers.ADAPTERS and self._adapts_trainers():
            return self.guarded(lambda: trainers.find_spec(name, self, self.named_recovery), None)
        return None

    def _adapts_trainers(self) -> bool:
        """A sidecar may not have said yet. Under `watch()` there is no recovery."""
        return "rescue" in self.mailbox.request() or self.mailbox.has_sidecar

    def invalidate_caches(self) -> None:
        """importlib calls this on every finder."""

    def _world_begins(self) -> None:
        self.recorder.begin_world()
        self._server.withdraw()
        self._start()

    def _capture_begins(self) -> None:
        self._server.withdraw()

    def heartbeat(self) -> None:
        self.heartbeats += 1
        self.counted_at = monotonic()
        self.ending.handled = exceptions.mark(sys.exc_info()[1])
        self._start()

    def _stepped(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        self.steps += 1
        self.counted_at = monotonic()
        self.step_timer.note(optimizer)
        self.ending.handled = exceptions.mark(sys.exc_info()[1])
        if self.steps < 8 or not self.steps & 63:
            self._start()
            self.stepping_threads.add(get_ident())
            if self.steps < 8:
                self.guarded(origins.note_step, None)
                found = self.guarded(lambda: torch_api.optimizer_devices(optimizer), self.devices)
                self.devices = self.devices | found
            if self.steps == 1:
                self.restored = self.guarded(lambda: torch_api.steps_of(optimizer), 0) > 1
            if self.steps == 2:
                self.guarded(self._check_recorders, None)
                self.losses = self._installer.losses()
            request = self.mailbox.request()
            self.guarded(lambda: self.weights.configure(request.get("weights")), None)
            if request.get("rescue", {}).get("unchanged"):
                self.guarded(self._start_recovery, None)
        self.weights.after_step(optimizer)
        if self.checkpoints.unsettled:
            self.checkpoints.follow_after_step()
        if self.recovery:
            self.recovery.after_step(optimizer)

    def _before_scaler_update(self, scaler: Any) -> None:
        self.weights.before_scaler_update(scaler)
        if self.recovery:
            self.recovery.before_scaler_update(scaler)

    def _start_recovery(self) -> Recovery:
        if self.recovery is None:
            from .snapshots.recovery import Recovery

            self.recovery = Recovery(self, self._folder)
        return self.recovery

    def named_recovery(self) -> Recovery:
        """For a script that calls `resumable` or `resume`, or has a trainer."""
        self._start()
        if self.recovery is None:
            self._await_request(lambda request: "rescue" in request)  # a sidecar may be starting
        return self._start_recovery()

    def _await_request(
        self, wanted: Callable[[Request], bool], limit_s: float = WATCHDOG_REPLY_S
    ) -> None:
        deadline = monotonic() + limit_s
        while not wanted(self.mailbox.request()) and monotonic() < deadline:
            sleep(0.02)

    def _before_save(self, path: str) -> None:
        """After a restart, lets the watchdog copy a checkpoint that this save could replace."""
        at_risk = self.mailbox.request().get("at_risk")
        if at_risk and not self.warned and (self.steps or path in at_risk):
            self.warned = True
            self.report_now()
            self.mailbox.alert()
            self._await_request(lambda request: not request.get("at_risk"), 5 * WATCHDOG_REPLY_S)
        if self.mailbox.request().get("copying"):
            limit_s = min(COPY_LIMIT_S, (torch_api.group_timeout(None) or 1e9) / 2)
            self.pause(+1)
            try:
                self._await_request(lambda request: not request.get("copying"), limit_s)
            finally:
                self.pause(-1)

    def report_now(self) -> None:
        self.guarded(self._writer.send, None)

    def unsound(self) -> str | None:
        """Why the watchdog takes this job's weights for ruined."""
        return self.mailbox.request().get("unsound")

    @property
    def captures_graph(self) -> bool:
        return self._graphs.capturing

    @property
    def has_replayed_graphs(self) -> bool:
        return self._graphs.has_replayed

    def _check_recorders(self) -> None:
        """Run in a step, since a short job may destroy its groups before our thread sees them."""
        if self.lock.acquire(timeout=0.1):
            try:
                self.identity.refresh()
                if self.identity.distributed:
                    self.recorder.poll(monotonic())
                    self._server.refresh()
                    if torch_api.release() > torch_api.NEWEST_TESTED:
                        self.recorder.check_entries()
            finally:
                self.lock.release()

    def _alarm_set(self) -> None:
        if self._forked:  # it may have no thread of ours, which could be asked
            with contextlib.suppress(OSError):
                self.mailbox.mark_alarm()

    def _note_exit(self, status: object) -> None:
        if get_ident() == self.main:
            self.guarded(self.identity.refresh, None)
            self.guarded(lambda: self.ending.note_exit(status, self.steps + self.heartbeats), None)
            if self.recovery:
                places = [(frame, frame.f_lineno) for frame in frames.walk(sys._getframe())]
                self._exited_in_loop = self.guarded(lambda: source.in_loop(places), False)

    def _script_ended(self) -> None:
        if self.main in self.stepping_threads and not self.finalizing:
            self.weights.at_exit()
        if self.is_rank or not self._forked or self._may_train():
            self.report_now()
        failed, in_loop = self.ending.failed, self._exited_in_loop
        is_over = failed or self.finalizing or self.main in self.stepping_threads
        if is_over and (recovery := self.recovery):
            self.guarded(lambda: recovery.at_exit(failed=failed, exited_in_loop=in_loop), None)

    def _at_exit(self) -> None:
        self.ended_at = self.ended_at or monotonic()
        self.finalizing = True
        self._script_ended()
        if self._shutdown:
            self._shutdown.at_exit()

    def _after_fork(self) -> None:
        with contextlib.suppress(Exception):
            self._forked = True
            if self.recovery:
                self.recovery.disown()
                self.recovery = None
            self._reset()
            if self._stack_fd is not None:  # a child's crash is not its parent's
                self.mailbox.disown(self._stack_fd)
                self._stack_fd = None
            self._allow_tracer(self.mailbox.request())
            callers = frames.walk(sys._getframe())
            if any(frame.f_code.co_filename.endswith(_FORKS_FOR_TORCH) for frame in callers):
                self._start()
            else:
                self._stack_fd = self.mailbox.open_stack_file(self._owns_faulthandler)

    def pause(self, change: int) -> None:
        self._start()
        with self.lock:
            self.pauses = max(0, self.pauses + change)
            self.guarded(self._writer.send, None)  # now: the paused block may never release the GIL

    # The thread

    def guarded(self, action: Callable[[], T], otherwise: T) -> T:
        """An error is kept for the next heartbeat, and never raised."""
        try:
            return action()
        except Exception as error:
            # A full disk is an error only under a sidecar; otherwise the watchdog moves the folder.
            full = getattr(error, "errno", None) == errno.ENOSPC and not self.mailbox.has_sidecar
            # The watchdog also makes the folder again, if somebody has deleted it.
            missing = error.filename if isinstance(error, FileNotFoundError) else ""
            if not full and not str(missing).startswith(self._folder):
                self.error = frames.text(repr(error))
            return otherwise

    def _run(self) -> None:
        # A signal taken by this thread would not interrupt the script's blocking calls.
        fatal = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, set(signal.valid_signals()) - fatal)
        self.own_ident, self.own_tid = get_ident(), get_native_id()
        files.guarded_thread = self.own_ident
        libc.name_thread()
        if self._forked:
            sleep(0.05)  # most forks exec or exit sooner
        while not self.finalizing:
            self.guarded(self._tick, None)
            # Uneven, so that samples don't fall at the same point of every step.
            sleep(self._period_s * (0.8 + 0.4 * (monotonic() * 7919 % 1)))

    def _allow_tracer(self, request: Request) -> None:
        ours = request.get("namespace") == self.mailbox.namespace
        if ours and request["watcher"] != self._watcher:
            self._watcher = request["watcher"]
            libc.allow_tracer(self._watcher)

    def _tick(self) -> None:
        request = self.mailbox.request()
        if self.mailbox.has_sidecar:
            self._serve_sidecar(request)
        if self._compiled.taken:  # at least one, inside a compiled graph
            self._compiled.taken, self.has_compiled_steps = False, True
            self.steps += 1
            self.counted_at = monotonic()
        if self.recovery:
            self.recovery.poll(request.get("rescue", {}))
        if request is not self._served or not self._writer.moves(request):
            self._served = request
            self._serve(request)
        with self.lock:
            if not self.finalizing:
                self._server.refresh()

    def _serve(self, request: Request) -> None:
        self._allow_tracer(request)
        self.is_rank = self.mailbox.name in request.get("ranks", ())
        # Each heartbeat costs CPU, so on a node with many ranks they are rarer until a stall.
        slowdown = 1 if request.get("look") else max(1, len(request.get("ranks", ())) / FEW_RANKS)
        self._period_s = min(OTHER_PERIOD_S, RANK_PERIOD_S * slowdown if self.is_rank else 1)
        if self.is_rank and self._stack_fd is None:
            self._stack_fd = self.mailbox.open_stack_file(self._owns_faulthandler)
        self.identity.refresh()
        self.weights.configure(request.get("weights"))
        if torch_api.imported():
            self.checkpoints.hook()  # for a library that was the last to be imported
        # Announce repeatedly to a sidecar: it may start late, and the shared folder may be wiped.
        interval = monotonic() // REANNOUNCE_S if self.mailbox.has_sidecar else 0
        described = None if self.is_rank else self.identity.describe()
        identity = (described, self.steps + self.heartbeats > 0, interval)
        changed = identity != self._announced and (not self._forked or self._may_train())
        if self.is_rank or changed or request.get("stacks", 0) != self._writer.stacks_sent:
            self._writer.send()
            self._announced = identity

    def _serve_sidecar(self, request: Request) -> None:
        host, log = request.get("gpu_sampler") or ("", "")
        if host == self.mailbox.name and log != self._gpu_log:
            from .sidecar import gpu_helper

            self._gpu_log = log
            gpu_helper.start(self._folder, host, os.path.basename(log))
        if self.mailbox.name in request.get("deputies", ()):
            from .sidecar import proxy

            if request.get("ending"):
                trains = bool(self._may_train() or self.heartbeats)
                self._shutdown = self._shutdown or proxy.TrainerShutdown(request, trains)
                self._shutdown.poll(request)
            if request.get("look"):
                copies = proxy.relay(request["ranks"])
                with self.lock:
                    self.mailbox.send(copies, ".proc")

    def _may_train(self) -> bool:
        """Whether a forked child is more than a loader worker or the like."""
        return bool(self.identity.claim or self.steps)
