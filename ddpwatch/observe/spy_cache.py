"""py-spy, run beside the loop, for a rank whose probe can't say enough."""

from concurrent.futures import Future

from ddpwatch import background
from ddpwatch.observe import stacks
from ddpwatch.observe.stacks import Dump

DUMP_LIMIT_S = 5.0
NATIVE_DUMP_LIMIT_S = 15.0


class SpyCache:
    """The latest dump of one process. The loop calls `refresh`, which never waits for py-spy."""

    def __init__(self, pid: int, *, native: bool) -> None:
        self._pid = pid
        self._native = native
        self._task: Future[None] | None = None
        self._next_at = 0.0
        self._interval_s = 3.0 if native else 1.0
        self.dump: Dump | None = None
        self.runs_python = False  # if so, a silent probe has failed, and is not just starved

    def refresh(self, now: float) -> None:
        busy = self._task is not None and not self._task.done()
        # A native dump pauses the process, so it is taken only until one has succeeded.
        enough = self._native and self.dump is not None and bool(self.dump.threads)
        if not busy and not enough and now >= self._next_at:
            self._next_at = now + self._interval_s
            self._interval_s = min(60.0 if self._native else 10.0, self._interval_s * 1.5)
            self._task = background.start(self._take)

    def _take(self) -> None:
        limit_s = NATIVE_DUMP_LIMIT_S if self._native else DUMP_LIMIT_S
        dump = stacks.spy(self._pid, native=self._native, limit_s=limit_s)
        if dump.threads:
            before = [t.frames for t in self.dump.threads] if self.dump else []
            moved = bool(before) and before != [t.frames for t in dump.threads]
            self.runs_python = self.runs_python or moved or not dump.gil_held
        if dump.threads or self.dump is None:
            self.dump = dump
