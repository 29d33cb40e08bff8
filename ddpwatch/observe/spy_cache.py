"""py-spy, run beside the loop, for a rank whose probe can't say enough."""

import threading

from ddpwatch.observe import stacks
from ddpwatch.observe.stacks import Dump

LIMIT_S, NATIVE_LIMIT_S = 5.0, 15.0


class SpyCache:
    """The latest dump of one process, for as long as it stands at one place."""

    def __init__(self, pid: int, *, native: bool) -> None:
        self._pid, self._native = pid, native
        self._busy = False
        self._next_at, self._interval_s = 0.0, 1.0
        self.dump: Dump | None = None
        self.runs_python = False  # so its probe could have run too

    def refresh(self, now: float) -> None:
        # A native dump pauses the process, so it is taken once.
        if not self._busy and now >= self._next_at and not (self._native and self.dump):
            self._busy, self._next_at = True, now + self._interval_s
            self._interval_s = min(10.0, self._interval_s * 1.5)
            threading.Thread(target=self._take, daemon=True).start()

    def _take(self) -> None:
        try:
            limit_s = NATIVE_LIMIT_S if self._native else LIMIT_S
            dump = stacks.spy(self._pid, native=self._native, limit_s=limit_s)
            if dump.threads:
                before = self.dump.threads if self.dump else ()
                moved = bool(before) and [t.frames for t in before] != [
                    t.frames for t in dump.threads
                ]
                self.runs_python = self.runs_python or moved or not dump.gil_held
            if dump.threads or self.dump is None:
                self.dump = dump
        finally:
            self._busy = False
