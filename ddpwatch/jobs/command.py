"""`ddpwatch run`: any command, which may start ranks of its own."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ddpwatch.jobs.job import rank_variables
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Outcome, UsageError, Verdict, Worker
from ddpwatch.settings.flags import stray_word


def check(command: Sequence[str]) -> None:
    if not shutil.which(command[0]):
        advice = stray_word(command[0]) or "give its path, or put `python` before a script"
        raise UsageError(f"{command[0]!r} is not a program that can be run; {advice}")
    is_python = len(command) > 1 and re.fullmatch(r"python[\d.]*", Path(command[0]).name)
    if is_python and not command[1].startswith("-") and not os.path.exists(command[1]):
        raise UsageError(f"the script {command[1]!r} does not exist; check the path")


class CommandJob:
    """The `Job` for one command, which the watchdog's loop starts anew for each attempt."""

    signal_grace_s = 30.0
    rendezvous = None

    def __init__(
        self,
        command: Sequence[str],
        max_restarts: int,
        probe: Path,
        signals: Signals,
        restart_args: Sequence[str],
    ) -> None:
        self._restart_args = list(restart_args)
        self.max_restarts = max_restarts
        self._command, self._probe = list(command), probe
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped_by_us = False
        signals.install(passed_on=[signal.SIGTSTP, signal.SIGWINCH])

    def start(self, attempt: int) -> None:
        environment = {**os.environ, **rank_variables(os.environ, self._probe, attempt)}
        self._process, self._stopped_by_us = None, False
        try:
            # In a session of its own, it gets the terminal's signals once: from us.
            self._process = subprocess.Popen(
                self._command + self._restart_args * (attempt > 0),
                env=environment,
                start_new_session=True,
                close_fds=False,
            )
        except OSError as error:
            raise UsageError(f"{self._command[0]!r} can't be run: {error.strerror}") from None

    def poll(self) -> tuple[Outcome, list[Worker]]:
        assert self._process
        code = self._process.poll()
        outcome = Outcome.RUNNING if code is None else Outcome.FAILED if code else Outcome.SUCCEEDED
        return outcome, [Worker(self._process.pid, None, code)]

    def note_ending(self, verdict: Verdict | None) -> None:
        self._stopped_by_us = self.poll()[0] is Outcome.RUNNING

    @property
    def exit_code(self) -> int | None:
        """The last attempt's, as a shell gives it. None if ddpwatch ended it for a fault."""
        code = self._process.poll() if self._process and not self._stopped_by_us else None
        return 128 - code if code and code < 0 else code

    def release(self) -> None:
        if self._process:
            self._process.poll()
