"""A whole run: start an attempt, watch it, end it, and start the next."""

import os
import signal
import time
from collections.abc import Callable

from ddpwatch import text
from ddpwatch.cluster.seating import exclusion
from ddpwatch.diagnose.decide.restarts import Restarts
from ddpwatch.jobs import reaper
from ddpwatch.jobs.command import CommandJob
from ddpwatch.jobs.job import LaunchError
from ddpwatch.jobs.signals import Interrupted
from ddpwatch.model import (
    Action,
    Decision,
    End,
    Event,
    EventName,
    Exit,
    Level,
    UsageError,
)
from ddpwatch.model.seats import Origin
from ddpwatch.settings import display
from ddpwatch.watchdog.alarms.weights import ask_for_checks
from ddpwatch.watchdog.context import RunContext, Target
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.job_view import Conclusion
from ddpwatch.watchdog.monitor import Monitor
from ddpwatch.watchdog.multinode.bench import JobOver
from ddpwatch.watchdog.multinode.restart import RestartCoordinator
from ddpwatch.watchdog.multinode.session import ClusterSession
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.recovery.rescues import Rescues
from ddpwatch.watchdog.shutdown import Shutdown

LEFTOVERS_S = 0.5  # for what outlives the ranks of a job that was told to stop
_SURVIVOR = "a process survived SIGKILL"


class Watchdog:
    """Runs on the main thread, which gets the signals. Only `_end_attempt` stops ranks."""

    def __init__(self, context: RunContext, target: Target) -> None:
        self._context = context
        self._target = target
        self._job = target.job
        self._events = context.events
        self._signals = context.signals
        self._identity = context.identity
        self._restarts = Restarts(
            target.job.max_restarts, context.settings, os.getenv("MASTER_PORT")
        )
        self._session = ClusterSession(context, target.job.rendezvous, self._restarts)
        self._coordinator = RestartCoordinator(context, self._session)
        self._rescues = Rescues(context, target)
        context.on_close(self._coordinator.leave)
        for warning in context.settings.warnings:
            context.emit(Event(EventName.SETTING_IGNORED, warning))

    def run(self) -> int:
        context = self._context
        started = time.monotonic()
        is_seated = True
        try:
            while (code := self._attempt()) is None:
                self._identity.attempt += 1
        except Interrupted:
            self._target.reaper.kill(lambda: len(self._signals.stops) > 1)
            code = 128 + self._signals.stops[0]
        except JobOver as over:
            code = over.exit_code
            is_seated = False  # the other nodes have later snapshots than any that is here
        except (LaunchError, UsageError) as error:
            if not self._identity.attempt and isinstance(error, UsageError):
                raise
            context.emit(Event(EventName.LAUNCH_FAILED, str(error)))
            code = Exit.FAILED
        say_how_to_go_on = self._conclude_rescues(code) if is_seated else lambda: None
        context.publisher.summarize()
        with contained(self._events):
            say_how_to_go_on()
        own_code = self._job.exit_code if isinstance(self._job, CommandJob) else None
        if context.settings.pass_exit_code and own_code and code == Exit.FAILED:
            code = own_code
        code = int(code)
        self._coordinator.exit_code = code
        context.announce_finish(code, time.monotonic() - started, own_code, self._identity.attempt)
        return code

    def _conclude_rescues(self, code: int) -> Callable[[], None]:
        with contained(self._events):
            return self._rescues.conclude(code, self._session.keep_up)
        return lambda: None

    def _attempt(self) -> int | None:
        """Returns the exit code, or None if another attempt is to follow."""
        context = self._context
        if self._signals.stops:
            raise Interrupted
        self._install_probe()
        context.reporter.end_stall()
        self._rescues.begin_attempt()
        ask_for_checks(context.settings, self._target.heartbeats)
        self._session.join()
        self._job.start(self._identity.attempt)
        with contained(self._events):
            self._announce_start()
        monitor = Monitor(
            context, Node(context, self._target), self._session, self._restarts, self._rescues
        )
        while True:
            conclusion = self._watch(monitor)
            concluded_at = time.monotonic()
            shutdown = Shutdown(context, monitor.node, self._session)
            if conclusion.end is not End.FAULT or self._stands(conclusion, monitor, shutdown):
                return self._end_attempt(conclusion, concluded_at, monitor, shutdown)

    def _announce_start(self) -> None:
        context = self._context
        attempt = self._identity.attempt
        changed = display.changed(context.settings)
        listed = [f"{k}={display.as_text(value)}" for k, value in changed.items() if k != "dir"]
        using = f" with {', '.join(listed)}" if listed and not attempt else ""
        where = f"events and evidence go to {context.folder.shown}/"
        message = f"watching attempt {attempt}{using}; {where}"
        # A pod's own name says nothing of its hardware.
        machine = text.unicode(os.getenv("K8S_NODE_NAME", "")) or None
        context.emit(
            Event(EventName.JOB_STARTED, message, {"settings": changed, "machine": machine})
        )

    def _watch(self, monitor: Monitor) -> Conclusion:
        return monitor.watch()

    def _end_attempt(
        self, conclusion: Conclusion, concluded_at: float, monitor: Monitor, shutdown: Shutdown
    ) -> int | None:
        """Every attempt ends here. Returns the exit code, or None if another is to follow."""
        decision = conclusion.decision or Decision(Action.KILL, exit_code=Exit.FAILED)
        match conclusion.end:
            case End.SUCCEEDED:
                return self._finish(monitor.node)
            case End.SIGNALLED:
                return self._pass_stop_on(monitor, shutdown)
            case End.DETACHED:
                return decision.exit_code
            case End.REGROUP:
                message = "the job's nodes have changed; restarting the ranks"
                self._context.emit(
                    Event(EventName.JOB_RESTARTING, message, level_override=Level.INFO)
                )
                survivors = self._stop(shutdown, self._job.signal_grace_s, in_full=True)
                self._rescues.read_last_reports(monitor.node)
                return self._agree_on_restart(_SURVIVOR if survivors else None, Exit.FAILED)
        self._job.note_ending(self._context.reporter.verdict)
        survivors = self._stop(shutdown, self._job.signal_grace_s)
        origin = decision.origin if self._is_own(decision.origin) else None
        broken_part = origin.hardware if origin else None
        if decision.action is not Action.RESTART:
            self._exclude_own_host(broken_part)
            self._coordinator.after_last_attempt()
            return decision.exit_code
        unfit = _SURVIVOR if survivors else broken_part
        with contained(self._events):
            ranks = monitor.node.evidence_ranks or monitor.node.ranks
            delay_s = concluded_at + decision.delay_s - time.monotonic()
            gpus = self._context.gpus
            keep_up = self._session.keep_up
            unfit = unfit or gpus.await_fit(ranks, delay_s, self._signals, keep_up)
            if unfit or (origin and self._session.is_on_trial()):  # its shards may go with it
                self._rescues.write_now(keep_up)
        if (code := self._agree_on_restart(unfit, decision.exit_code)) is None:
            message = f"restarting ({decision.reason})"
            self._context.emit(
                Event(EventName.JOB_RESTARTING, message, {"delay_s": decision.delay_s})
            )
        return code

    def _is_own(self, origin: Origin | None) -> bool:
        client = self._session.client
        return origin is not None and origin.node in (None, client and client.config.index)

    def _exclude_own_host(self, reason: str | None) -> None:
        """Logs that this node's hardware has ended the job, so that a scheduler can avoid it."""
        if reason:
            self._context.emit(exclusion(self._identity.node, reason))

    def _install_probe(self) -> None:
        try:
            self._target.heartbeats.install()
        except OSError as error:
            message = (
                f"can't write the probe's files to {error.filename or 'a temporary folder'}"
                f" ({error.strerror}); free some room there, or set TMPDIR"
            )
            if not self._identity.attempt:
                raise UsageError(message) from None
            message += ". Hangs are NOT detected meanwhile"
            self._context.emit(Event(EventName.PROBE_MISSING, message))

    def _stands(self, conclusion: Conclusion, monitor: Monitor, shutdown: Shutdown) -> bool:
        """Waits for what must be saved, and withdraws the verdict if the job moves meanwhile."""
        stands = True
        decision = conclusion.decision or Decision(Action.KILL)
        self._rescues.set_ending(True)
        with contained(self._events):
            shutdown.await_writes()
        with contained(self._events):
            stands = self._coordinator.await_evidence(monitor.has_moved, decision)
        if not stands:
            self._restarts.withdraw(decision)
            monitor.withdraw()
            self._rescues.set_ending(False)
            with contained(self._events):
                self._context.reporter.withdraw()
        return stands

    def _stop(self, shutdown: Shutdown, grace_s: float, *, in_full: bool = False) -> list[int]:
        """Ends every process of the job. Returns those that survived SIGKILL."""
        shutdown.warn_of_cut_writes(signal.SIGTERM)
        self._target.reaper.terminate()
        shutdown.wait(grace_s, in_full=in_full)
        return shutdown.kill()

    def _finish(self, node: Node) -> int:
        with contained(self._events):
            self._context.gpus.check(node.ranks, fresh=True)  # a brief job had no reading yet
        with contained(self._events):
            if not self._target.reaper.wait(1.0):  # an upload, say: torchrun leaves those alone too
                pids = text.ranges(self._target.reaper.parents())
                message = f"the job succeeded and left pid {pids} running"
                self._context.emit(Event(EventName.PROCESSES_LEFT, message))
        self._rescues.read_last_reports(node)
        coordinator = self._coordinator
        for step in (
            self._job.release,
            coordinator.join_exit_barrier,
            coordinator.after_last_attempt,
        ):
            with contained(self._events):
                step()
        return Exit.SUCCESS

    def _pass_stop_on(self, monitor: Monitor, shutdown: Shutdown) -> int:
        """Passes the user's signal on, and gives the ranks time to save, unless they are hung."""
        node = monitor.node
        number = self._signals.stops[0]
        processes = self._target.reaper
        grace_s = self._job.signal_grace_s
        hung = monitor.hung
        who = "ranks that still work" if hung else "ranks"
        message = (
            f"got {signal.Signals(number).name}; {who} have"
            f" {text.duration(grace_s)} to exit, and longer while they write a file (Ctrl+C again"
            " ends them now)"
        )
        self._context.emit(Event(EventName.JOB_STOPPING, message))
        with contained(self._events):
            self._session.announce_stop()
        with contained(self._events):
            self._rescues.set_ending(hung)
            if not hung and not self._signals.delivered:
                self._rescues.before_signal(node, number, self._session.keep_up)
        if not self._signals.delivered:
            shutdown.warn_of_cut_writes(number)
            node.poll()
            processes.pass_on(number, node.workers, groups=True)
        reaper.send(processes.members(), signal.SIGCONT)
        self._rescues.after_signal()

        def ranks_are_gone() -> bool:
            node.poll()
            pids = {rank.pid for rank in node.ranks} | {worker.pid for worker in node.workers}
            return not pids & processes.parents().keys()

        shutdown.wait(grace_s, in_full=not hung, over=ranks_are_gone)
        if ranks_are_gone():
            self._stop(shutdown, LEFTOVERS_S)
        else:
            shutdown.kill()
        self._rescues.read_last_reports(node)
        return 128 + number

    def _agree_on_restart(self, unfit: str | None, code: int) -> int | None:
        """Returns None if every node can start another attempt; else the exit code."""
        veto = Decision(Action.KILL, unfit, Exit.HARDWARE) if unfit else None
        if not self._signals.stops:
            veto = self._coordinator.agree(veto)
        if self._signals.stops and not unfit:
            self._context.reporter.overrule("ddpwatch was told to stop")
            raise Interrupted
        if veto is None:
            return None
        self._exclude_own_host(unfit)
        self._context.reporter.overrule(veto.reason)
        return veto.exit_code or code
