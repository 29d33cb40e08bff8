"""A bounded queue in front of a file, stderr or a collector, any of which may be slow or down."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

MAX_QUEUED = 2000
SEND_TIMEOUT_S = 10.0  # of one send to a collector
FIRST_RETRY_S = 0.25
LAST_RETRY_S = 5.0


class Refused(OSError):
    """A permanent failure, which is not retried."""


def http_error(status: int) -> OSError:
    kind = OSError if status in (408, 429) or status >= 500 else Refused
    return kind(0, f"HTTP {status}")


def reason(error: BaseException) -> str:
    """Returns the cause of a failure.

    Never str(error), in which HTTP libraries quote the secret URL.
    """
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for link in chain:
        if isinstance(link, TimeoutError):
            return "timed out"
        if isinstance(link, OSError) and isinstance(link.strerror, str):
            return link.strerror
    return type(chain[-1]).__name__


class Sink:
    """Sends lines in order on its own thread, and retries failures.

    Any thread may `put`, which never blocks. A full queue drops its oldest line, since the verdict
    is among the newest.
    """

    def __init__(
        self,
        name: str,
        send: Callable[[Sequence[bytes]], None],
        on_error: Callable[[str], None],
        on_dropped: Callable[[str, int], None],
        batch: int = 1,
    ) -> None:
        self._name = name
        self._send = send
        self._batch = batch
        self._on_error = on_error
        self._on_dropped = on_dropped
        self._queue: deque[bytes] = deque()
        self._sending: list[bytes] = []
        self._dropped = 0
        self._finishing = self._stopped = False
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, name=name, daemon=True).start()

    def put(self, line: bytes) -> None:
        with self._changed:
            if len(self._queue) >= MAX_QUEUED:
                self._queue.popleft()
                self._dropped += 1
            self._queue.append(line)
            self._changed.notify_all()

    def finish(self) -> None:
        """Try again now, and stop at the next failure."""
        with self._changed:
            self._finishing = True
            self._changed.notify_all()

    def flush(self, deadline: float) -> bool:
        """Call after `finish`. True if every line was sent by the deadline."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._stopped or not (self._sending or self._queue),
                deadline - time.monotonic(),
            )
            return not (self._dropped or self._sending or self._queue)

    def close(self) -> None:
        """Give up on what has not been sent, and count it."""
        with self._changed:
            blocked = not self._stopped and bool(self._sending)
            dropped = self._dropped + len(self._sending) + len(self._queue)
            self._stopped = True
            self._changed.notify_all()
        if blocked:
            self._on_error("timed out")
        if dropped:
            self._on_dropped(self._name, dropped)

    def _drain(self) -> None:
        delay_s = FIRST_RETRY_S
        while self._fill_batch():
            last_try = self._finishing
            if self._send_batch():
                delay_s = FIRST_RETRY_S
                continue
            with self._changed:
                self._stopped |= last_try
                self._changed.notify_all()
                if not self._finishing:
                    self._changed.wait(delay_s)  # a new event is worth a try at once
            delay_s = min(2 * delay_s, LAST_RETRY_S)

    def _fill_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._sending or self._queue or self._stopped)
            while self._queue and len(self._sending) < self._batch:
                self._sending.append(self._queue.popleft())
            return not self._stopped

    def _send_batch(self) -> bool:
        """Returns True if the batch was sent or refused; False if it must be retried."""
        refused = 0
        try:
            self._send(self._sending)
        except Exception as error:
            self._on_error(reason(error))
            if not isinstance(error, Refused):
                return False
            refused = len(self._sending)
        with self._changed:
            recovered = 0 if refused or self._stopped else self._dropped
            self._dropped += refused - recovered
        if recovered:
            self._on_dropped(self._name, recovered)
        with self._changed:
            self._sending = []
            self._changed.notify_all()
        return True
