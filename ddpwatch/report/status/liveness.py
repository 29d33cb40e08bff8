"""Whether the watchdog's own loop is alive, judged from its thread's CPU clock.

Ticks can't show it, since a rendezvous or a hot GPU may rightly delay them for any length of time.
But every such wait wakes several times a second to check for a signal, which takes a little CPU.
So a thread that uses no CPU is blocked, and one that uses a whole core without ticking is spinning.
"""

UNHEALTHY_AFTER_S = 120.0
LONGEST_GAP_S = 5.0  # a longer one means that the whole process was suspended
SPINNING_CORES = 0.9


class LoopLiveness:
    def __init__(self, now: float, cpu_s: float) -> None:
        self._at = now
        self._cpu_s = cpu_s
        self._tick: object = None
        self._blocked_s = self._spinning_s = 0.0

    def sample(self, now: float, cpu_s: float, tick: object) -> None:
        """Call about once a second. `tick` is anything that changes with each tick."""
        passed_s = now - self._at
        used_s = cpu_s - self._cpu_s
        counted_s = min(passed_s, LONGEST_GAP_S)
        ticked = tick != self._tick
        self._at = now
        self._cpu_s = cpu_s
        self._tick = tick
        self._blocked_s = 0.0 if ticked or used_s > 0 else self._blocked_s + counted_s
        spins = not ticked and used_s >= SPINNING_CORES * passed_s
        self._spinning_s = self._spinning_s + counted_s if spins else 0.0

    @property
    def problem(self) -> str | None:
        for state, seconds in (("blocked", self._blocked_s), ("spinning", self._spinning_s)):
            if seconds >= UNHEALTHY_AFTER_S:
                return f"the watchdog's loop has been {state} for {seconds:.0f} s"
        return None
