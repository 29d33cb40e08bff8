"""A whole run: start an attempt, watch it, stop it cleanly, and start the next."""

import signal
import time
from collections.abc import Sequence

import psutil

from ddpwatch import text
from ddpwatch.diagnose import gpu_health
from ddpwatch.jobs import reaper
from ddpwatch.jobs.job import LaunchError
from ddpwatch.jobs.signals import Interrupted
from ddpwatch.model import (
    Action,
    Decision,
    Event,
    EventName,
    Exit,
    FinishEvent,
    GpuSample,
    Level,
    Outcome,
    RankSample,
    UsageError,
)
from ddpwatch.watchdog.attempt import Attempt
from ddpwatch.watchdog.context import RunContext
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.stop import Shutdown

LEFTOVERS_S = 0.5  # for what outlives the ranks of a job that was told to stop
COOL_S, FREE_S = 300.0, 20.0
MEMORY_SLACK = 256 << 20
_SURVIVOR = "a process survived SIGKILL"


class Watchdog:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._events, self._signals = context.events, context.signals

    def run(self) -> int:
        started = time.monotonic()
        try:
            while (code := self._attempt()) is None:
                self._events.identity.attempt += 1
        except Interrupted:
            self._context.reaper.kill(lambda: len(self._signals.stops) > 1)
            code = 128 + self._signals.stops[0]
        except (LaunchError, UsageError) as error:
            if not self._events.identity.attempt and isinstance(error, UsageError):
                raise
            self._say(Event(EventName.LAUNCH_FAILED, str(error)))
            code = Exit.FAILED
        self._context.publisher.summarize()
        restarts = (
            f", after {text.count(self._events.identity.attempt, 'restart')}"
            if self._events.identity.attempt
            else ""
        )
        self._say(
            FinishEvent(
                EventName.JOB_FINISHED,
                f"finished with exit code {int(code)}{restarts}",
                {
                    "exit_code": int(code),
                    "duration_s": time.monotonic() - started,
                    "watched_ranks": len(set(self._context.watched.values())),
                    "longest_stall_s": self._context.longest_stall_s,
                },
                level_override=Level.ERROR if code else None,
                exit_code=int(code),
            )
        )
        return int(code)

    def _say(self, event: Event) -> None:
        with contained(self._events):
            self._events.emit(event)

    def _attempt(self) -> int | None:
        """The exit code, or None to go again."""
        context = self._context
        if self._signals.stops:
            raise Interrupted
        self._install_probe()
        context.reporter.end_stall()
        context.coordinator.meet()
        context.job.start(self._events.identity.attempt)
        self._say(
            Event(
                EventName.JOB_STARTED,
                f"watching attempt {self._events.identity.attempt}; events and evidence go to"
                f" {context.run.shown}/",
            )
        )
        attempt = Attempt(context)
        while True:
            ending, stop = attempt.watch(), Shutdown(context, attempt.node)
            if ending.outcome is Outcome.SUCCEEDED:
                return self._succeed(attempt)
            if ending.outcome is Outcome.RUNNING and ending.decision is None:
                return self._obey(attempt, stop)
            if ending.outcome is Outcome.REGROUP:
                return self._regroup(stop)
            decision = ending.decision or Decision(Action.KILL, exit_code=Exit.FAILED)
            restart_at = time.monotonic() + decision.delay_s
            if self._stands(attempt, stop, decision):
                break
        context.job.note_ending(context.reporter.verdict)
        survivors = self._stop(stop, context.job.signal_grace_s)
        if decision.action is Action.RESTART:
            return self._restart(
                decision, restart_at, attempt.node.judged or attempt.ranks, survivors
            )
        context.coordinator.move_on()
        return decision.exit_code

    def _install_probe(self) -> None:
        try:
            self._context.heartbeats.install()
        except OSError as error:
            message = (
                f"can't write the probe's files to {error.filename or 'a temporary folder'}"
                f" ({error.strerror}); free some room there, or set TMPDIR"
            )
            if not self._events.identity.attempt:
                raise UsageError(message) from None
            self._say(
                Event(EventName.PROBE_MISSING, f"{message}. Hangs are NOT detected meanwhile")
            )

    def _stands(self, attempt: Attempt, stop: Shutdown, decision: Decision) -> bool:
        """Wait for what must be saved, and withdraw the verdict if the job has moved meanwhile."""
        context, stands = self._context, True
        with contained(self._events):
            stop.await_writes()
        with contained(self._events):
            stands = context.coordinator.await_saves(attempt.has_moved, decision)
        if not stands:
            attempt.withdraw()
            with contained(self._events):
                context.reporter.withdraw()
        return stands

    def _regroup(self, stop: Shutdown) -> int | None:
        self._say(
            Event(
                EventName.JOB_RESTARTING,
                "the job's nodes have changed; restarting the ranks",
                level_override=Level.INFO,
            )
        )
        survivors = self._stop(stop, self._context.job.signal_grace_s, in_full=True)
        return self._agree(_SURVIVOR if survivors else None, Exit.FAILED)

    def _stop(self, stop: Shutdown, grace_s: float, *, in_full: bool = False) -> list[int]:
        """End every process of the job. Returns those that survived SIGKILL."""
        stop.before_signal(signal.SIGTERM)
        self._context.reaper.terminate()
        stop.wait(grace_s, in_full=in_full)
        return self._kill(stop)

    def _kill(self, stop: Shutdown) -> list[int]:
        survivors = stop.kill()
        with contained(self._events):
            self._context.job.release()
        self._events.release()
        if survivors:
            self._say(
                Event(
                    EventName.KILL_FAILED,
                    f"pid {text.ranges(survivors)} survived SIGKILL, probably inside a driver"
                    " or on a dead mount; the node may need a reboot",
                )
            )
        return survivors

    def _succeed(self, attempt: Attempt) -> int:
        context = self._context
        with contained(self._events):
            context.refresh_gpus()  # a brief job ends before the sampler has looked for a GPU
            context.watch_gpus(attempt.ranks)
        with contained(self._events):
            if not context.reaper.wait(1.0):  # an upload, say: torchrun leaves those alone too
                pids = text.ranges(context.reaper.parents())
                self._say(
                    Event(
                        EventName.PROCESSES_LEFT, f"the job succeeded and left pid {pids} running"
                    )
                )
        for last_step in (
            context.job.release,
            context.coordinator.part,
            context.coordinator.move_on,
        ):
            with contained(self._events):
                last_step()
        return Exit.SUCCESS

    def _obey(self, attempt: Attempt, stop: Shutdown) -> int:
        """Pass the user's signal on, and give the ranks time to save, unless they stand still."""
        context, number = self._context, self._signals.stops[0]
        grace_s, hung = context.job.signal_grace_s, attempt.hung
        self._say(
            Event(
                EventName.JOB_STOPPING,
                f"got {signal.Signals(number).name}; ranks {'that still work ' * hung}have"
                f" {text.duration(grace_s)} to exit, and longer while they write a file"
                " (Ctrl+C again ends them now)",
            )
        )
        with contained(self._events):
            context.coordinator.stopping()
        if not self._signals.delivered:
            stop.before_signal(number)
            context.reaper.pass_on(number, attempt.poll()[1], groups=True)
        reaper.send(context.reaper.members(), signal.SIGCONT)

        def ranks_are_gone() -> bool:
            pids = {rank.pid for rank in attempt.ranks} | {w.pid for w in attempt.poll()[1]}
            return not pids & context.reaper.parents().keys()

        stop.wait(grace_s, in_full=not hung, over=ranks_are_gone)
        if ranks_are_gone():
            self._stop(stop, LEFTOVERS_S)
        else:
            self._kill(stop)
        return 128 + number

    def _restart(
        self,
        decision: Decision,
        restart_at: float,
        ranks: Sequence[RankSample],
        survivors: list[int],
    ) -> int | None:
        unfit = _SURVIVOR if survivors else None
        with contained(self._events):
            unfit = unfit or self._await_gpus(ranks, restart_at - time.monotonic())
        if (code := self._agree(unfit, decision.exit_code)) is not None:
            return code
        self._say(
            Event(
                EventName.JOB_RESTARTING,
                f"restarting ({decision.reason})",
                {"delay_s": decision.delay_s},
            )
        )
        return None

    def _agree(self, unfit: str | None, code: int) -> int | None:
        """None if every node can start another attempt; else the exit code."""
        veto = Decision(Action.KILL, unfit, Exit.HARDWARE) if unfit else None
        if not self._signals.stops:
            veto = self._context.coordinator.agree(veto)
        if self._signals.stops and not unfit:
            self._context.reporter.overrule("ddpwatch was told to stop")
            raise Interrupted
        if veto is None:
            return None
        self._context.reporter.overrule(veto.reason)
        return veto.exit_code or code

    def _is_freed(self, gpu: GpuSample, job_pids: set[int | None]) -> bool:
        first = self._context.first_seen.get(gpu.index)
        if (
            first is None
            or gpu.memory_used is None
            or gpu.memory_used <= (first.memory_used or 0) + MEMORY_SLACK
        ):
            return True
        # More is in use than before the job. It is a neighbour's if its users are all alive.
        return (
            bool(gpu.pids)
            and not job_pids & set(gpu.pids or ())
            and all(map(psutil.pid_exists, gpu.pids or ()))
        )

    def _await_gpus(self, ranks: Sequence[RankSample], delay_s: float) -> str | None:
        """Back off, and let the GPUs cool and empty. Returns why one is not fit to restart on."""
        context, began = self._context, time.monotonic()
        announced = False
        while not self._signals.stops:
            waited_s = time.monotonic() - began
            context.watch_gpus(ranks)
            context.coordinator.keep_up()
            gpus = gpu_health.gpus_of(ranks, context.gpus.poll())
            if reason := gpu_health.unfit(gpu_health.gpus_used(ranks, gpus)):
                return reason
            hot = [gpu.index for gpu in gpus if gpu_health.is_hot(gpu) and waited_s < COOL_S]
            full = [
                gpu.index
                for gpu in gpus
                if not self._is_freed(gpu, {r.pid for r in ranks}) and waited_s < FREE_S
            ]
            if not hot and not full and waited_s >= delay_s:
                break
            if not announced and (hot or (full and waited_s > 2)):
                announced = True
                what = (
                    f"{text.duration(COOL_S)} for GPU {text.ranges(hot)} to cool"
                    if hot
                    else (
                        f"{text.duration(FREE_S)} for the memory of GPU {text.ranges(full)} to be"
                        " freed"
                    )
                )
                self._say(Event(EventName.AWAITING_GPU, f"waiting up to {what}"))
            self._signals.sleep(0.1 if hot or full else min(0.1, delay_s - waited_s))
        return None
