"""Runs the real command line on real processes, and waits on conditions."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from ddpwatch.cluster.node_config import PORT_OFFSET
from tests.support import forks
from tests.support.fork_server import Fork

ROOT = forks.ROOT
DDPWATCH = [sys.executable, "-m", "ddpwatch"]


_RESERVATIONS = []


def _reserve(port):
    """An abstract socket's name is a lock among all test processes, and ends with its holder."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0ddpwatch-test-port-{port}")
        with socket.socket() as trial:
            trial.bind(("", port))
    except OSError:
        lock.close()
        return False
    _RESERVATIONS.append(lock)
    return True


def free_port():
    """A port, and the store's beside it, that stay free until the caller's job binds them.

    Both are outside the range from which the kernel numbers outgoing connections and `bind(0)`.
    """
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    for port in range(12000, 65536 - PORT_OFFSET):
        pair = port, port + PORT_OFFSET
        if not any(low <= each <= high for each in pair) and all(map(_reserve, pair)):
            return port
    raise OSError("no port is free outside net.ipv4.ip_local_port_range")


def release_ports():
    while _RESERVATIONS:
        _RESERVATIONS.pop().close()


def wait_for(condition, limit=120):
    deadline = time.monotonic() + limit
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def files_under(folder, pattern):
    """Unlike `rglob`, this does not fail when a running job removes one of its folders."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path for path in paths if path.match(pattern))


class Run:
    """One command in a folder of its own, with stdout and stderr in files.

    A Python starts as a fork where it can, unless it must be `cold`.
    """

    def __init__(self, folder, command, env=None, cold=False, **popen):
        self.folder, self.token = Path(folder), uuid.uuid4().hex
        self._out, self._err = (self.folder / f"{self.token}.{n}" for n in ("out", "err"))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("DDPWATCH_")}
        self.env = {
            **inherited,
            "DDPWATCH_CONFIG": "off",
            "TEST_MARK": self.token,
            "TMPDIR": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **forks.QUIET,
            **{name: str(value) for name, value in (env or {}).items()},
        }
        words = [str(word) for word in command]
        is_plain = popen.keys() <= {"start_new_session", "modules", "prelude"}
        if cold or not is_plain or not forks.can_fork(words, self.env):
            start = functools.partial(subprocess.Popen, stdin=subprocess.PIPE)
            popen.pop("modules", None)
        else:
            start = Fork
        with self._out.open("ab") as out, self._err.open("ab") as err:
            popen |= {"cwd": self.folder, "env": self.env, "stdout": out, "stderr": err}
            self.process = start(words, **popen)

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    def signal_all(self, number):
        """As if the machine had: the launcher goes first, so that it sees none of it."""
        for process in sorted(self.processes(), key=lambda p: p.pid != self.process.pid):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def _await(self, find):
        wait_for(lambda: find() or self.process.poll() is not None)
        assert find(), f"it exited with {self.process.returncode}:\n{self.stderr[-4000:]}"
        return find()

    def await_output(self, pattern):
        return self._await(lambda: re.search(pattern, self.stdout))

    def await_event(self, name):
        return self._await(lambda: self.events(name))[0]

    def type(self, text):
        self.process.stdin.write(text.encode())
        self.process.stdin.flush()

    def finish(self, code, limit=180):
        found = self.process.wait(limit)
        assert found == code, f"exit {found}, not {code}:\n{self.stderr[-6000:]}"
        return self

    def events(self, name=None):
        texts = [path.read_text() for path in files_under(self.folder, "events*.jsonl")]
        lines = [line for text in texts for line in text.split("\n")[:-1]]
        events = [json.loads(line) for line in lines if name is None or name in line]
        return [event for event in events if name in (None, event["event"])]

    def incident_paths(self):
        return sorted(files_under(self.folder, "incident.json"), key=os.path.getmtime)

    def incidents(self):
        return [json.loads(path.read_text()) for path in self.incident_paths()]

    @property
    def verdict(self):
        """The last that ended an attempt, or else the last: a slow moment may be reported too."""
        incidents = self.incidents()
        endings = [incident for incident in incidents if incident["action"] != "report"]
        return (endings or incidents)[-1]["verdict"]

    def processes(self, such_that=lambda _: True):
        """Every live process that this run started. One may end while `such_that` looks at it."""
        found = []
        for pid in psutil.pids():  # `process_iter` would remember an earlier holder of a pid
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get("TEST_MARK") == self.token and such_that(process):
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self.process.stdin.close()
