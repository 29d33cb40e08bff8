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


def check(command: Sequence[str]) -> None:
    if not shutil.which(command[0]):
        raise UsageError(
            f"{command[0]!r} is not a program that can be run; give its path, or put `python`"
            " before a script"
        )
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
        signals.install(passed_on=[signal.SIGTSTP, signal.SIGWINCH])

    def start(self, attempt: int) -> None:
        environment = {**os.environ, **rank_variables(os.environ, self._probe, attempt)}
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
        """Only torchrun's callers expect more than an exit code."""

    def release(self) -> None:
        if self._process:
            self._process.poll()
