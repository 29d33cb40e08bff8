"""A whole run: start an attempt, watch it, stop it cleanly, and start the next."""

import signal
import time
from collections.abc import Sequence
from typing import Any

import psutil

from ddpwatch import text
from ddpwatch.diagnose import gpu_health
from ddpwatch.jobs import reaper, writes
from ddpwatch.jobs.job import LaunchError
from ddpwatch.jobs.signals import Interrupted
from ddpwatch.model import Action, Decision, Exit, GpuSample, Outcome, RankSample, UsageError
from ddpwatch.watchdog.attempt import Attempt
from ddpwatch.watchdog.guard import contained
from ddpwatch.watchdog.parts import Parts

GRACE_S = 2.0
COOL_S, FREE_S = 300.0, 20.0
MEMORY_SLACK = 256 << 20
_SURVIVOR = "a process survived SIGKILL"


class Watchdog:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._events, self._signals = parts.events, parts.signals

    def run(self) -> int:
        started = time.monotonic()
        try:
            while (code := self._attempt()) is None:
                self._events.attempt += 1
        except Interrupted:
            self._parts.reaper.kill(self._impatient)
            code = 128 + self._signals.stops[0]
        except (LaunchError, UsageError) as error:
            if not self._events.attempt and isinstance(error, UsageError):
                raise
            self._say("launch_failed", "error", str(error))
            code = Exit.FAILED
        self._parts.board.summarize()
        restarts = (
            f", after {text.count(self._events.attempt, 'restart')}" if self._events.attempt else ""
        )
        self._say(
            "job_finished",
            "error" if code else "info",
            f"finished with exit code {int(code)}{restarts}",
            exit_code=int(code),
            duration_s=time.monotonic() - started,
        )
        return int(code)

    def _say(self, event: str, level: str, message: str, **fields: Any) -> None:
        with contained(self._events):
            self._events.emit(event, level, message, **fields)

    def _attempt(self) -> int | None:
        """The exit code, or None to go again."""
        parts = self._parts
        if self._signals.stops:
            raise Interrupted
        parts.heartbeats.install()
        parts.reporter.end_stall()
        parts.team.meet()
        parts.job.start(self._events.attempt)
        self._say(
            "job_started",
            "info",
            f"watching attempt {self._events.attempt}; events and evidence go to"
            f" {parts.run.shown}/",
        )
        attempt = Attempt(parts)
        ending = attempt.watch()
        if ending.outcome is Outcome.SUCCEEDED:
            return self._succeed(attempt)
        if ending.outcome is Outcome.RUNNING and ending.decision is None:
            return self._obey(attempt)
        if ending.outcome is Outcome.REGROUP:
            return self._regroup()
        decision = ending.decision or Decision(Action.KILL, exit_code=Exit.FAILED)
        parts.job.note_ending(parts.reporter.verdict)
        restart_at = time.monotonic() + decision.delay_s
        with contained(self._events):
            writes.await_writes(
                parts.reaper.members, self._announce_write, lambda: bool(self._signals.stops)
            )
        with contained(self._events):
            parts.team.await_saves()
        survivors = self._stop(GRACE_S)
        if decision.action is Action.RESTART:
            return self._restart(decision, restart_at, attempt.ranks, survivors)
        parts.team.move_on()
        return decision.exit_code

    def _regroup(self) -> int | None:
        self._say("job_restarting", "info", "the job's nodes have changed; restarting the ranks")
        survivors = self._stop(self._parts.job.signal_grace_s)
        return self._agree(_SURVIVOR if survivors else None, Exit.FAILED)

    def _announce_write(self, path: str) -> None:
        self._say(
            "awaiting_write",
            "info",
            f"letting the write of {path} finish, for up to {writes.LIMIT_S:.0f} s",
        )

    def _impatient(self) -> bool:
        """A second Ctrl+C. Schedulers repeat SIGTERM without meaning that."""
        return len(self._signals.stops) > 1 and self._signals.stops[-1] == signal.SIGINT

    def _stop(self, grace_s: float) -> list[int]:
        """End every process of the job. Returns those that survived SIGKILL."""
        parts = self._parts
        parts.reaper.terminate()
        parts.reaper.wait(grace_s, self._impatient)
        survivors = parts.reaper.kill(self._impatient)
        with contained(self._events):
            parts.job.release()
        self._events.release()
        if survivors:
            self._say(
                "kill_failed",
                "error",
                f"pid {text.ranges(survivors)} survived SIGKILL, probably inside a driver or on a"
                " dead mount; the node may need a reboot",
            )
        return survivors

    def _succeed(self, attempt: Attempt) -> int:
        parts = self._parts
        with contained(self._events):
            parts.refresh_gpus()  # a brief job ends before the sampler has looked for a GPU
            parts.watch_gpus(attempt.ranks)
        with contained(self._events):
            if not parts.reaper.wait(1.0):  # an upload, say: torchrun leaves those alone too
                pids = text.ranges(parts.reaper.parents())
                self._say(
                    "processes_left", "info", f"the job succeeded and left pid {pids} running"
                )
        for last_step in (parts.job.release, parts.team.part, parts.team.move_on):
            with contained(self._events):
                last_step()
        return Exit.SUCCESS

    def _obey(self, attempt: Attempt) -> int:
        """Pass the user's signal on, and give the ranks time to save, unless they are hung."""
        parts, number = self._parts, self._signals.stops[0]
        grace_s = GRACE_S if attempt.hung else parts.job.signal_grace_s
        self._say(
            "job_stopping",
            "warning",
            f"got {signal.Signals(number).name}; the ranks have {text.duration(grace_s)} to exit"
            " (Ctrl+C again ends them now)",
        )
        with contained(self._events):
            parts.team.stopping()
        if not self._signals.delivered:
            parts.reaper.pass_on(number, attempt.poll()[1], groups=True)
        reaper.send(parts.reaper.members(), signal.SIGCONT)

        def over() -> bool:
            pids = {rank.pid for rank in attempt.ranks} | {w.pid for w in attempt.poll()[1]}
            return self._impatient() or not pids & parts.reaper.parents().keys()

        parts.reaper.wait(grace_s, over)
        self._stop(0.5)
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
            "job_restarting", "warning", f"restarting ({decision.reason})", delay_s=decision.delay_s
        )
        return None

    def _agree(self, unfit: str | None, code: int) -> int | None:
        """None if every node can start another attempt; else the exit code."""
        veto = Decision(Action.KILL, unfit, Exit.HARDWARE) if unfit else None
        if not self._signals.stops:
            veto = self._parts.team.agree(veto)
        if self._signals.stops and not unfit:
            self._parts.reporter.overrule("ddpwatch was told to stop")
            raise Interrupted
        if veto is None:
            return None
        self._parts.reporter.overrule(veto.reason)
        return veto.exit_code or code

    def _is_freed(self, gpu: GpuSample, job_pids: set[int | None]) -> bool:
        first = self._parts.first_seen.get(gpu.index)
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
        parts, began = self._parts, time.monotonic()
        announced = False
        while not self._signals.stops:
            waited_s = time.monotonic() - began
            parts.watch_gpus(ranks)
            parts.team.keep_up()
            gpus = gpu_health.gpus_of(ranks, parts.gpus.poll())
            if reason := gpu_health.unfit(gpus):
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
                self._say("awaiting_gpu", "info", f"waiting up to {what}")
            self._signals.sleep(0.1 if hot or full else min(0.1, delay_s - waited_s))
        return None
