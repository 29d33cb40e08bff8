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
from ddpwatch.jobs.standby.rank.import_recorder import ImportContext

STANDBY_REPLY_TIMEOUT_S = 10.0
_ENVIRON_BYTES = 8192  # in /proc/PID/environ, for the variables of the future rank
_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True, slots=True)
class RankLaunchSpec:
    """How torch starts one rank."""

    command: Sequence[str]
    environment: Mapping[str, str]
    redirects: Mapping[int, int]  # from stdout's or stderr's number to its log file's descriptor


class Standby:
    """A process that preloads torch for the pool. `promote` makes it a rank, or kills it."""

    def __init__(self, last: RankLaunchSpec, contexts: Mapping[str, ImportContext]) -> None:
        """Starts it as the `last` rank was started; `contexts` are that rank's recorded imports."""
        self.stages = set(contexts)
        self.ready = False
        self.refusal: str | None = None
        self._command = last.command
        # Its /proc/PID/environ must show no RANK, nor any other variable of an attempt.
        visible = {
            name: value
            for name, value in last.environment.items()
            if name in ("PYTHONPATH", JOB_VARIABLE)
            or (os.environ.get(name) == value and name not in ("RANK", "LOCAL_RANK", VARIABLE))
        }
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(STANDBY_REPLY_TIMEOUT_S)
        with theirs:
            self.process = subprocess.Popen(
                last.command,
                env={**visible, VARIABLE: f"{MARK}{theirs.fileno():<{_ENVIRON_BYTES}}"},
                stdout=subprocess.DEVNULL if 1 in last.redirects else None,
                stderr=subprocess.DEVNULL if 2 in last.redirects else None,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send({"environment": last.environment, "contexts": contexts})

    def _send(self, message: Mapping[str, Any], files: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # reading the reply reports the failure
            socket.send_fds(self._channel, [b" "], files)
            self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _read_reply(self) -> None:
        try:
            self.refusal = json.loads(self._channel.recv(1 << 16))
        except TimeoutError:
            self.refusal = f"the standby did not answer within {STANDBY_REPLY_TIMEOUT_S:.0f} s"
        except (OSError, ValueError):
            self.refusal = "the standby has died"
        self.ready = self.refusal is None

    def poll(self) -> None:
        if not self.refusal:
            poller = select.poll()
            poller.register(self._channel, select.POLLIN)
            if poller.poll(0):
                self._read_reply()

    def promote(self, spec: RankLaunchSpec, contexts: Mapping[str, ImportContext]) -> str | None:
        """Make it the rank; or dismiss it, and return why it can't be."""
        self.poll()
        if not self.ready:
            self.refusal = self.refusal or "no standby was ready yet"
        elif spec.command != self._command:
            self.refusal = "the rank's command has changed"
        else:
            self.process.send_signal(signal.SIGCONT)
            message = {
                "environment": spec.environment,
                "contexts": contexts,
                "redirected": list(spec.redirects),
                "signals": [(n, signal.getsignal(n) == signal.SIG_IGN) for n in _SIGNALS],
            }
            self._send(message, list(spec.redirects.values()))
            self._read_reply()
        if self.refusal:
            self.dismiss()
        self._channel.close()
        return self.refusal

    def dismiss(self) -> None:
        self._channel.close()
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
