"""Makes the parts of the probe, and passes the hooks' news on to them."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys

# Bound now: gevent and eventlet later replace these in their modules with greenlets' own.
from _thread import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any

from . import changes, frames, holding, torch_api, trainers
from .data.checks import DataChecks
from .heartbeat_writer import HeartbeatWriter
from .hooks import dead_threads, origins, reads
from .hooks.checkpoints import CheckpointLog
from .hooks.graphs import Graphs
from .own_thread import ProbeThread
from .process import ProbedProcess
from .protocol import Report, Request
from .stacks import exceptions, source
from .weights.checks import WeightChecks

if TYPE_CHECKING:
    from .snapshots.recovery import Recovery

WATCHDOG_REPLY_S = 2.0
COPY_LIMIT_S = 600.0
FIRST_STEPS = 8
_FORKS_FOR_TORCH = ("torch/utils/data/dataloader.py", "torch/multiprocessing/spawn.py")


class Probe:
    """There is one in each process. Its hooks run on the script's threads, and never raise.

    A rank's child gets no thread of ours until it shows that it may train, since only a process
    with a single thread can enter a user namespace.
    """

    def __init__(self, folder: str) -> None:
        # The hooks hold on to these, so they outlast a fork.
        self._compiled = torch_api.CompiledSteps()
        self.checkpoints = CheckpointLog(lambda: self.process.progress.total, self._before_save)
        self.weights = WeightChecks()
        self._data = DataChecks(lambda: self.weights.is_on, self.weights.may_read)
        self._owns_faulthandler = not faulthandler.is_enabled()
        self._stack_fd: int | None = None
        self._begin(ProbedProcess(folder, Graphs(), forked=False))
        self._installer = changes.Installer(
            self._listeners(), lambda *arguments: self.process.guarded(*arguments)
        )

    def _begin(self, process: ProbedProcess) -> None:
        """Makes the parts that a forked child needs anew."""
        self.process = process
        self.recovery: Recovery | None = None
        self._writer = HeartbeatWriter(process, self.checkpoints, self._describe_parts)
        self._thread = ProbeThread(process, self._writer, self._each_tick, self._each_report)
        self._about_to_save = False
        self._exited_in_loop = False
        self._compiled.taken = False
        self.checkpoints.saves.clear()
        self.weights.begin(process)
        self._data.begin(process)
        dead_threads.forget()

    def _listeners(self) -> changes.Listeners:
        notes_reads = self.process.mailbox.request().get("rescue", {}).get("notes_reads", False)
        return changes.Listeners(
            weights=self.weights,
            data=self._data,
            checkpoints=self.checkpoints,
            graphs=self.process.graphs,
            compiled=self._compiled,
            notes_reads=notes_reads and not torch_api.is_torchrun(),
            stepped=self._stepped,
            scaler_updates=self._before_scaler_update,
            world_begins=self._world_begins,
            graph_replayed=self.heartbeat,
            capture_begins=lambda: self._thread.server.withdraw(),
            exit_called=self._note_exit,
            alarm_set=self._alarm_set,
            script_ended=self._script_ended,
            process_exits=self._at_exit,
            forked=self._after_fork,
        )

    def install(self) -> None:
        mailbox = self.process.mailbox
        if mailbox.has_sidecar:
            mailbox.set_variables()
        # Now, so that a runtime that handles SIGSEGV itself, such as a JVM, comes after us.
        self._stack_fd = mailbox.open_stack_file(self._owns_faulthandler)
        with contextlib.suppress(OSError):
            reads.first_folder = os.getcwd()
        self._installer.install()
        sys.meta_path.insert(0, self)
        if self._adapts_trainers():
            for name in trainers.ADAPTERS.keys() & sys.modules.keys():
                trainers.wrap(sys.modules[name], self.named_recovery)
        if torch_api.imported() or not mailbox.is_helper():
            self._thread.start()
        else:
            self._thread.allow_tracer(mailbox.request())

    # The finder on sys.meta_path

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        """Gets a turn on the importing thread, where adding a hook is safe."""
        if name == "torch":
            self._thread.start()
        if torch_api.imported():
            self._installer.install()
        if name in trainers.ADAPTERS and self._adapts_trainers():
            guarded = self.process.guarded
            return guarded(lambda: trainers.find_spec(name, self, self.named_recovery), None)
        return None

    def invalidate_caches(self) -> None:
        """importlib calls this on every finder."""

    def _adapts_trainers(self) -> bool:
        """A sidecar may not have asked for recovery yet. Under `watch()` there is none."""
        return "rescue" in self.process.mailbox.request() or self.process.mailbox.has_sidecar

    # What the script calls

    def heartbeat(self) -> None:
        self.process.progress.count_heartbeat()
        self.process.ending.handled = exceptions.mark(sys.exc_info()[1])
        self._thread.start()
        if (
            holding.position(self.process) >= self.process.hold_at
            and not self.process.progress.steps
        ):
            holding.hold(self.process, self.pause)

    def pause(self, change: int) -> None:
        self._thread.start()
        with self.process.lock:
            self.process.pauses = max(0, self.process.pauses + change)
            self._report_now()  # the paused block may never release the GIL

    def named_recovery(self) -> Recovery:
        """Serves a script that calls `resumable` or `resume`, or that has a trainer."""
        self._thread.start()
        if self.recovery is None:  # a sidecar may still be starting
            self.process.mailbox.await_request(lambda asked: "rescue" in asked, WATCHDOG_REPLY_S)
        return self._start_recovery()

    def _start_recovery(self) -> Recovery:
        if self.recovery is None:
            from .snapshots.host import Host, ProbeCalls
            from .snapshots.recovery import Recovery

            calls = ProbeCalls(self.pause, self._report_now, self.heartbeat)
            self.recovery = Recovery(Host(self.process, self.checkpoints, calls))
        return self.recovery

    def _report_now(self) -> None:
        self.process.guarded(self._writer.send, None)

    # Hooks

    def _world_begins(self) -> None:
        self._installer.install()  # for a module that was the last to be imported
        self.process.recorder.begin_world()
        self._thread.server.withdraw()
        self._thread.start()

    def _stepped(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        progress = self.process.progress
        progress.count_step(optimizer)
        self.process.ending.handled = exceptions.mark(sys.exc_info()[1])
        if progress.eager_steps < FIRST_STEPS or not progress.eager_steps & 63:
            self._after_some_steps(optimizer)
        self.weights.after_step(optimizer)
        if self.checkpoints.unsettled:
            self.checkpoints.follow_after_step()
        if self.recovery:
            self.recovery.after_step(optimizer)
        if progress.steps >= self.process.hold_at:
            holding.hold(self.process, self.pause)

    def _after_some_steps(self, optimizer: Any) -> None:
        """Does what would cost too much in every step."""
        process = self.process
        progress = process.progress
        self._thread.start()
        progress.note_thread()
        if progress.eager_steps < FIRST_STEPS:
            process.guarded(origins.note_step, None)
            process.guarded(lambda: progress.note_optimizer(optimizer), None)
        if progress.eager_steps == 2:
            process.guarded(self._check_recorders, None)
            process.losses = self._installer.losses()
        request = process.mailbox.request()
        process.guarded(lambda: self.weights.configure(request.get("weights")), None)
        if request.get("rescue", {}).get("unchanged"):
            process.guarded(self._start_recovery, None)

    def _check_recorders(self) -> None:
        """Runs in a step, since a short job may destroy its groups before our thread sees them."""
        process = self.process
        if process.lock.acquire(timeout=0.1):
            try:
                process.identity.refresh()
                if process.identity.distributed:
                    process.recorder.poll(monotonic())
                    self._thread.server.refresh()
                    if torch_api.release() > torch_api.NEWEST_TESTED:
                        process.recorder.check_entries()
            finally:
                process.lock.release()

    def _before_scaler_update(self, scaler: Any) -> None:
        self.weights.before_scaler_update(scaler)
        if self.recovery:
            self.recovery.before_scaler_update(scaler)

    def _before_save(self, path: str) -> None:
        """After a restart, lets the watchdog copy a checkpoint that this save could replace."""
        mailbox = self.process.mailbox
        at_risk = mailbox.request().get("at_risk")
        if at_risk and not self._about_to_save and (self.process.progress.steps or path in at_risk):
            self._about_to_save = True
            self._report_now()
            mailbox.alert()
            mailbox.await_request(lambda asked: not asked.get("at_risk"), 5 * WATCHDOG_REPLY_S)
        if mailbox.request().get("copying"):
            limit_s = min(COPY_LIMIT_S, (torch_api.group_timeout(None) or 1e9) / 2)
            self.pause(+1)
            try:
                mailbox.await_request(lambda asked: not asked.get("copying"), limit_s)
            finally:
                self.pause(-1)

    def _alarm_set(self) -> None:
        if self.process.forked:  # it may have no thread of ours, which could be asked
            with contextlib.suppress(OSError):
                self.process.mailbox.mark_alarm()

    def _note_exit(self, status: object) -> None:
        process = self.process
        if get_ident() == process.main:
            process.guarded(process.identity.refresh, None)
            process.guarded(lambda: process.ending.note_exit(status, process.progress.total), None)
            if self.recovery:
                places = [(frame, frame.f_lineno) for frame in frames.walk(sys._getframe())]
                self._exited_in_loop = process.guarded(lambda: source.in_loop(places), False)

    def _script_ended(self) -> None:
        process = self.process
        main_has_trained = process.main in process.progress.stepping_threads
        if main_has_trained and not process.finalizing:
            self.weights.at_exit()
        if process.is_rank or not process.forked or process.may_train:
            self._report_now()
        failed = process.ending.failed
        if (failed or process.finalizing or main_has_trained) and (recovery := self.recovery):
            in_loop = self._exited_in_loop
            process.guarded(lambda: recovery.at_exit(failed=failed, exited_in_loop=in_loop), None)

    def _at_exit(self) -> None:
        self.process.finalizing = True
        self._script_ended()
        self._thread.at_exit()

    def _after_fork(self) -> None:
        with contextlib.suppress(Exception):
            if self.recovery:
                self.recovery.disown()
            self._begin(ProbedProcess(self.process.folder, self.process.graphs, forked=True))
            mailbox = self.process.mailbox
            if self._stack_fd is not None:  # a child's crash is not its parent's
                mailbox.disown(self._stack_fd)
                self._stack_fd = None
            self._thread.allow_tracer(mailbox.request())
            callers = frames.walk(sys._getframe())
            if any(frame.f_code.co_filename.endswith(_FORKS_FOR_TORCH) for frame in callers):
                self._thread.start()
            else:
                self._stack_fd = mailbox.open_stack_file(self._owns_faulthandler)

    # Chores, which run on the probe's thread

    def _each_tick(self, request: Request) -> None:
        self.process.progress.count_compiled_steps(self._compiled)
        if self.process.is_rank:
            self.process.hold_at = holding.step_to_hold_at(request)
        if self.recovery:
            self.recovery.poll(request.get("rescue", {}))

    def _each_report(self, request: Request) -> None:
        if self.process.is_rank and self._stack_fd is None:
            self._stack_fd = self.process.mailbox.open_stack_file(self._owns_faulthandler)
        self.weights.configure(request.get("weights"))
        if torch_api.imported():
            self.checkpoints.hook()  # for a library that was the last to be imported

    def _describe_parts(self) -> Report:
        waste = {**self._data.describe(), "still": self.weights.still_weights()}
        return {
            "waste": waste if any(waste.values()) else None,
            "about_to_save": self._about_to_save,
            "weights": self.weights.describe(self.process.ended_at is not None),
            "rescue": self.recovery.describe() if self.recovery else None,
        }
