"""Whether another attempt is started, and after how long."""

import re
from dataclasses import replace

from ddpwatch.diagnose.decide import origins
from ddpwatch.diagnose.decide.policy import STEPS_TO_TRUST
from ddpwatch.model import Action, Cause, Decision, Exit, Retry, Snapshot, Tier, Verdict
from ddpwatch.settings import Settings

SAME_FAILURES = 3
MAX_BACKOFF_S = 30.0
_PORT = re.compile(r"port: (\d+)|bind to \S+:(\d+)")


class Restarts:
    """Decides what follows each failed attempt of one run: a restart after a delay, or the end.

    The watchdog's loop calls it, on the main thread. It has no clock and does no I/O. It grants
    at most `budget` restarts, and none for a failure that a restart can't mend.
    """

    def __init__(
        self, budget: int | None, settings: Settings, given_port: str | None = None
    ) -> None:
        """`budget` is None if another program restarts the job. `given_port` is MASTER_PORT."""
        self.budget = budget
        self.used = 0
        self._settings = settings
        self._signatures: list[object] = []
        self._places: list[str | None] = []  # where the latest failures started, all alike
        self._early_failures = 0  # attempts in a row that hardly trained
        self._damaged: str | None = None  # the checkpoint that the last attempt could not load
        self._busy_ports = {given_port} - {None}  # a restart would fail on these again

    def decide(
        self,
        verdict: Verdict,
        snapshot: Snapshot,
        obstacle: str | None = None,
        *,
        can_spare_a_node: bool = False,
    ) -> Decision:
        """Call it once for each attempt that is being ended. An `obstacle` bars a restart."""
        origin = origins.find(verdict, snapshot)
        hardware = origin.hardware if origin else None
        decision = self._decide(verdict, snapshot, obstacle, hardware, can_spare_a_node)
        if hardware and decision.exit_code in (Exit.FAILED, Exit.HUNG):
            decision = replace(decision, exit_code=Exit.HARDWARE)
        place = origins.place(verdict, snapshot) if origin else None
        self._places = [*self._places, place] if self._places[-1:] == [place] else [place]
        if place and len(self._places) > 1:
            seen = f"the last {len(self._places)} failures started on {place}"
            decision = replace(decision, reason=f"{decision.reason}; {seen}")
        return replace(decision, origin=origin)

    def _decide(
        self,
        verdict: Verdict,
        snapshot: Snapshot,
        obstacle: str | None,
        hardware: str | None,
        can_spare_a_node: bool,
    ) -> Decision:
        crashed = verdict.tier is Tier.CRASH
        code = Exit.FAILED if crashed else Exit.HUNG
        steps = max((rank.steps or rank.heartbeats for rank in snapshot.ranks), default=0)
        self._early_failures = 0 if steps >= STEPS_TO_TRUST else self._early_failures + 1
        self._signatures.append(_signature(verdict, snapshot))
        repeats = self._signatures[-SAME_FAILURES:].count(self._signatures[-1])
        stays_damaged = self._checkpoint_stays_damaged(verdict, trained=steps >= STEPS_TO_TRUST)
        if verdict.tier is Tier.RUINED:
            return Decision(Action.KILL, "--check-weights is kill", Exit.RUINED)
        if verdict.cause == Cause.EXIT_HANG:
            return Decision(Action.KILL, "training had finished", Exit.HUNG_AT_EXIT)
        is_elsewhere = verdict.retry is Retry.ELSEWHERE
        if (hardware or is_elsewhere) and not (hardware and can_spare_a_node):
            reason = "try another node" if is_elsewhere else hardware
            return Decision(Action.KILL, reason or "", Exit.HARDWARE)
        if verdict.retry is Retry.NEVER or self._port_stays_busy(verdict):
            return Decision(Action.KILL, "a restart can't help", code)
        if not crashed and self._settings.on_hang == "kill":
            return Decision(Action.KILL, "--on-hang is kill", code)
        if self.budget is None:
            return Decision(Action.KILL, "that is up to whoever started the trainer", code)
        if self.used >= self.budget:
            spent = {0: "--max-restarts is 0", 1: "the one restart is used"}
            reason = spent.get(self.budget, f"all {self.budget} restarts used")
            return Decision(Action.KILL, reason, code)
        if obstacle:
            return Decision(Action.KILL, obstacle, code)
        if stays_damaged:
            return Decision(Action.KILL, "a restart would load the same damaged checkpoint", code)
        if repeats >= SAME_FAILURES and not hardware:
            reason = f"{repeats} attempts in a row failed the same way at the same step"
            return Decision(Action.KILL, reason, code)
        self.used += 1
        # The delay grows only while attempts fail before they train, or fail in the same way.
        doublings = max(self._early_failures + 1 if self._early_failures else 0, repeats - 1)
        delay_s = min(MAX_BACKOFF_S, 0.25 * 2 ** min(10, doublings))
        return Decision(Action.RESTART, f"{self.used} of {self.budget}", code, delay_s)

    def withdraw(self, decision: Decision) -> None:
        """Takes back the last decision, which was not carried out: the attempt goes on."""
        del self._signatures[-1:], self._places[-1:]
        self.used = max(0, self.used - (decision.action is Action.RESTART))

    def _port_stays_busy(self, verdict: Verdict) -> bool:
        """Returns True if the busy port is a fixed one.

        A script that picks its own may find a free one.
        """
        if verdict.cause != Cause.PORT_IN_USE or verdict.exception is None:
            return False
        found = _PORT.search(" ".join([verdict.exception.message, *verdict.exception.causes]))
        port = found and (found[1] or found[2])
        again = port is not None and port in self._busy_ports
        self._busy_ports.add(port)
        return again

    def _checkpoint_stays_damaged(self, verdict: Verdict, *, trained: bool) -> bool:
        """Says whether the file predates this attempt, or also failed the one before.

        A newer one gets one more try, since another rank may only have been writing it. An attempt
        that trained did not resume from the file, which may be one sample of its data.
        """
        before = self._damaged
        self._damaged = None
        if verdict.cause != Cause.CHECKPOINT_DAMAGED or trained:
            return False
        file = verdict.exception and verdict.exception.file
        self._damaged = file.path if file else ""
        return self._damaged == before or bool(file and file.changed_since_start is False)

    def decide_blindly(self) -> Decision:
        """For a crash that has no verdict, only the budget counts."""
        if self.used >= (self.budget or 0):
            return Decision(Action.KILL, "no restart is left", Exit.FAILED)
        self.used += 1
        return Decision(Action.RESTART, f"{self.used} of {self.budget}", Exit.FAILED, 1.0)


def _signature(verdict: Verdict, snapshot: Snapshot) -> object:
    """Equal for two attempts that failed the same way at the same step.

    A resumed job counts optimizer steps from 0, so the script's own counters are compared too.
    """
    numbers = set(verdict.culprits or verdict.suspects)
    named = [rank for rank in snapshot.ranks if rank.rank in numbers]
    # A rank that was killed or froze could not be asked, and its count of steps is out of date.
    known = [r for r in named if r.position] or [r for r in snapshot.ranks if r.position][:1]
    if not known:
        return object()  # equal to no other
    lines = {(where.file, where.line) for where in verdict.where}
    positions = [(rank.steps, rank.position) for rank in known]
    return verdict.tier, verdict.cause, verdict.culprits, lines, positions
