"""The servers that have imported torch, of which all workers of one pytest share one set."""

import atexit
import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing import connection
from pathlib import Path

import psutil

from tests.support import forks

ROOM = " " * 30_000  # in the server's arguments and environment, for a fork to write its own
_HOME = "TEST_FORK_SERVERS"
_STARTED = []


def home():
    """Returns the pid that the servers end with, and the private folder of their sockets.

    The first process to call this is that owner, and its descendants share its servers.
    """
    if _HOME not in os.environ:
        folder = tempfile.mkdtemp(prefix="forks-", dir="/tmp")  # a socket's path must be short
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.environ[_HOME] = f"{os.getpid()}:{folder}"
    owner, _, folder = os.environ[_HOME].partition(":")
    return int(owner), Path(folder)


def _supervise(client):
    """Stands between the server and the fork, to tell the test its pid and then its exit code."""
    os.setsid()  # Linux shares the CPU out by session, and each rank has one of its own
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, (*standard, reply), *_ = socket.recv_fds(client, 1 << 17, 4)
    pid = forks.fork(descriptors=standard, **json.loads(request))
    os.close(standard[0])
    os.write(reply, b"%11d" % pid)
    os.write(reply, b"%11d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _serve(modules):
    owner = psutil.Process(home()[0])
    forks.prepare_server(modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=os.dup(0))
    while owner.is_running():
        if connection.wait([listener], timeout=1):
            with listener.accept()[0] as client:
                if not os.fork():
                    try:
                        _supervise(client)
                    finally:
                        os._exit(0)


def _start(path, modules):
    command = [sys.executable, "-u", "-m", __name__, ROOM, *modules]
    env = {**os.environ, "ROOM": ROOM}
    env.pop("PYTHONPATH", None)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(path))
        listener.listen()
        _STARTED.append(subprocess.Popen(command, stdin=listener, env=env, cwd=forks.ROOT))


def _connect(modules):
    folder = home()[1]
    path = folder / hashlib.sha256(repr([sys.executable, *modules]).encode()).hexdigest()[:12]
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            _start(path, modules)
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(str(path))
    return server


class Fork:
    """Has the part of `Popen` that tests use. `prelude` is code that runs before the program."""

    def __init__(
        self, words, cwd, env, stdout, stderr, start_new_session=False, modules=(), prelude=""
    ):
        request = {"words": words, "env": env, "folder": str(cwd), "prelude": prelude}
        request["is_session"] = start_new_session
        (stdin, typed), (self._replies, reply) = os.pipe(), os.pipe()
        with _connect(modules) as server:
            descriptors = [stdin, stdout.fileno(), stderr.fileno(), reply]
            socket.send_fds(server, [json.dumps(request).encode()], descriptors)
        os.close(stdin), os.close(reply)
        self.stdin, self.returncode = os.fdopen(typed, "wb"), None
        self.args, self.pid = words, int(os.read(self._replies, 11))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not connection.wait([self._replies], timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = int(os.read(self._replies, 11))
            os.close(self._replies)
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


if __name__ == "__main__":
    _serve(sys.argv[2:])
