"""One standby, as the launcher sees it."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ddpwatch.jobs.job import JOB_VARIABLE
from ddpwatch.jobs.standby.rank import MARK, VARIABLE
from ddpwatch.jobs.standby.rank.import_recorder import Scene

ANSWER_S = 10.0
_ROOM = 8192  # in which the standby will show a rank's variables
_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True, slots=True)
class Recipe:
    """How torch starts one rank."""

    command: Sequence[str]
    environment: Mapping[str, str]
    redirects: Mapping[int, int]  # for 1 and 2, the open file that takes its place


class Standby:
    def __init__(self, last: Recipe, scenes: Mapping[str, Scene]) -> None:
        """Starts a process like the rank that `last` made, whose imports found `scenes`."""
        self.stages = set(scenes)
        self.ready = False
        self.refusal: str | None = None
        self._command = last.command
        # Seen from outside it has no RANK, nor anything else that belongs to an attempt.
        shown = {
            name: value
            for name, value in last.environment.items()
            if name in ("PYTHONPATH", JOB_VARIABLE)
            or (os.environ.get(name) == value and name not in ("RANK", "LOCAL_RANK", VARIABLE))
        }
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(ANSWER_S)
        with theirs:
            self.process = subprocess.Popen(
                last.command,
                env={**shown, VARIABLE: f"{MARK}{theirs.fileno():<{_ROOM}}"},
                stdout=subprocess.DEVNULL if 1 in last.redirects else None,
                stderr=subprocess.DEVNULL if 2 in last.redirects else None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send({"environment": last.environment, "scenes": scenes})

    def _send(self, message: Mapping[str, Any], files: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # the missing answer will tell
            socket.send_fds(self._channel, [b" "], files)
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _listen(self) -> None:
        try:
            self.refusal = json.loads(self._channel.recv(1 << 16))
        except TimeoutError:
            self.refusal = f"the standby did not answer within {ANSWER_S:.0f} s"
        except (OSError, ValueError):
            self.refusal = "the standby has died"
        self.ready = self.refusal is None

    def poll(self) -> None:
        if not self.refusal:
            poller = select.poll()
            poller.register(self._channel, select.POLLIN)
            if poller.poll(0):
                self._listen()

    def call(self, recipe: Recipe, scenes: Mapping[str, Scene]) -> str | None:
        """Make it the rank; or dismiss it, and return why it can't be."""
        self.poll()
        if not self.ready:
            self.refusal = self.refusal or "no standby was ready yet"
        elif recipe.command != self._command:
            self.refusal = "the rank's command has changed"
        else:
            self.process.send_signal(signal.SIGCONT)
            message = {
                "environment": recipe.environment,
                "scenes": scenes,
                "redirected": list(recipe.redirects),
                "signals": [(n, signal.getsignal(n) == signal.SIG_IGN) for n in _SIGNALS],
            }
            self._send(message, list(recipe.redirects.values()))
            self._listen()
        if self.refusal:
            self.dismiss()
        self._channel.close()
        return self.refusal

    def dismiss(self) -> None:
        self._channel.close()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
