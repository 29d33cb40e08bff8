"""Signals sent to ddpwatch. A handler only takes note; the loop acts."""

import contextlib
import os
import select
import signal
import time
from collections.abc import Iterable

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)
# For how long a rank's failure is taken as its answer to one of those. Under SLURM they warn of the
# time limit, minutes ahead; elsewhere they may only ask a script for its statistics.
ANSWER_S = 60.0
SLURM_ANSWER_S = 900.0


class Interrupted(Exception):
    """A stopping signal came while no rank was running."""


class Signals:
    """Make and use it on the main thread. `stops` lists the signals that ask ddpwatch to stop."""

    def __init__(self) -> None:
        self.stops: list[int] = []
        self.delivered = False  # the ranks have already had the first of `stops`
        self._others: list[int] = []
        self._warning: tuple[int, float] | None = None
        self._stopping: set[int] = set(STOPPING)
        self._passed_on: set[int] = set(PASSED_ON)
        self._nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.install()

    def install(self, *, stopping: Iterable[int] = (), passed_on: Iterable[int] = ()) -> None:
        self._stopping.update(stopping)
        self._passed_on.update(passed_on)
        for number in self._stopping | self._passed_on:
            ignored = number == signal.SIGHUP and self._nohup
            signal.signal(number, signal.SIG_IGN if ignored else self.note)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)

    def uninstall(self) -> None:
        signal.set_wakeup_fd(-1)
        for number in self._stopping | self._passed_on:
            signal.signal(
                number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            )

    def note(self, number: int, _frame: object = None) -> None:
        (self.stops if number in self._stopping else self._others).append(number)

    def pending_warning(self) -> int | None:
        """Returns a signal that may be a scheduler's warning, if one has yet to be passed on."""
        return next((number for number in self._others if number in PASSED_ON), None)

    def take_others(self) -> list[int]:
        taken = self._others
        self._others = []
        for number in taken:
            if number in PASSED_ON:
                self._warning = number, time.monotonic()
        return taken

    def failure_obeys_warning(self) -> bool:
        """Call it when a rank has failed. Soon after SIGUSR1 or 2, that counts as a stop."""
        if self._warning and not self.stops:
            number, passed_at = self._warning
            limit_s = SLURM_ANSWER_S if "SLURM_JOB_ID" in os.environ else ANSWER_S
            if time.monotonic() - passed_at <= limit_s:
                self.stops.append(number)
                self.delivered = True
        return bool(self.stops)

    def sleep(self, seconds: float, *others: int) -> bool:
        """Returns early on a signal; or if one of the other descriptors is ready, and says so."""
        ready = select.select([self._reader, *others], [], [], max(0.0, seconds))[0]
        if self._reader in ready:
            with contextlib.suppress(BlockingIOError):
                os.read(self._reader, 1024)
        return any(descriptor in ready for descriptor in others)
