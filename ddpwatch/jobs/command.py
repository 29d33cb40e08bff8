"""`ddpwatch run`: any command, which may start ranks of its own."""

import itertools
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

_SHELL = re.compile(r"(ba|da|z|k|a)?sh")


def check(command: Sequence[str]) -> None:
    if not shutil.which(command[0]):
        advice = stray_word(command[0]) or "give its path, or put `python` before a script"
        raise UsageError(f"{command[0]!r} is not a program that can be run; {advice}")
    is_python = len(command) > 1 and re.fullmatch(r"python[\d.]*", Path(command[0]).name)
    if is_python and not command[1].startswith("-") and not os.path.exists(command[1]):
        raise UsageError(f"the script {command[1]!r} does not exist; check the path")


def _with_restart_args(command: Sequence[str], words: Sequence[str]) -> list[str]:
    """After `sh -c TEXT`, the first word is `$0`, and the others reach only a TEXT that asks."""
    shells = [n for n, word in enumerate(command) if _SHELL.fullmatch(Path(word).name)]
    options = itertools.takewhile(
        lambda word: word[:1] in "-+" or word == "pipefail",
        command[shells[0] + 1 :] if shells else (),
    )
    flags = list(options)
    if not words or not any(re.fullmatch(r"-[a-z]*c[a-z]*", flag) for flag in flags):
        return [*command, *words]
    rest = command[shells[0] + 1 + len(flags) :]
    if not rest or not re.search(r"\$\{?[@*0-9]", rest[0]):
        raise UsageError(
            f"--restart-args would not reach the script, since `{command[shells[0]]} -c` drops"
            ' extra words; put "$@" after the arguments of the script in the quoted command'
        )
    has_name = len(rest) > 1 or "$0" in rest[0]
    return [*command, *([] if has_name else [command[shells[0]]]), *words]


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
        self._on_restart = _with_restart_args(command, restart_args)
        self.max_restarts = max_restarts
        self._command = list(command)
        self._probe = probe
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped_by_us = False
        signals.install(passed_on=[signal.SIGTSTP, signal.SIGWINCH])

    def start(self, attempt: int) -> None:
        environment = {**os.environ, **rank_variables(os.environ, self._probe, attempt)}
        self._process = None
        self._stopped_by_us = False
        try:
            # In a session of its own, it gets the terminal's signals once: from us.
            self._process = subprocess.Popen(
                self._on_restart if attempt else self._command,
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
        """Returns the last attempt's, as a shell gives it.

        None if ddpwatch ended it for a fault.
        """
        code = self._process.poll() if self._process and not self._stopped_by_us else None
        return 128 - code if code and code < 0 else code

    def release(self) -> None:
        if self._process:
            self._process.poll()
