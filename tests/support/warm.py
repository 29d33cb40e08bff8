"""Starts jobs as forks of a process that has imported torch, which saves seconds for each.

The watchdog and the ranks are the real ones. Only the launcher is replaced, so use this wherever
the start of a job is not what is tested.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import random
import runpy
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import psutil

from ddpwatch import settings
from ddpwatch.jobs import probe_folder
from ddpwatch.jobs.job import rank_variables
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Exit, Outcome, UsageError, Worker
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.report.incidents.saver import Saver
from ddpwatch.settings import flags
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.run import Watchdog
from tests.support.harness import ROOT, Run, wait_for

QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "DO_NOT_TRACK": "1",
    "WANDB_ERROR_REPORTING": "false",
}


def warm_up(*modules):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", **QUIET)
    import torch

    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()  # which imports dynamo
    for name in modules:
        __import__(name)
    gc.freeze()


def fork(action):
    """The child exits with what `action` returns."""
    if pid := os.fork():
        return pid
    try:
        code = action()
        sys.stdout.flush()
        os._exit(code)
    except BaseException:
        traceback.print_exc()
        os._exit(70)


def play(script):
    """Runs the script as Python would: its threads are joined, and its exit handlers run."""
    code = 0
    try:
        try:
            runpy.run_path(script, run_name="__main__")
        except Exception:
            traceback.print_exc()
            sys.exit(1)
    except SystemExit as stop:
        code = stop.code or 0
    threading._shutdown()
    atexit._run_exitfuncs()
    return code


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class ForkedJob:
    """With no `probe`, its ranks run as they would without ddpwatch."""

    signal_grace_s, rendezvous = 30.0, None

    def __init__(self, size, probe, signals, words=("train.py",), max_restarts=0):
        self._size, self._probe, self._signals, self._words = size, probe, signals, list(words)
        self.max_restarts, self.restart_args = max_restarts, []

    def start(self, attempt):
        port = _free_port()
        pids = [fork(functools.partial(self._rank, n, attempt, port)) for n in range(self._size)]
        self._codes = dict.fromkeys(pids)

    def variables(self, number, port):
        place = {"RANK": number, "LOCAL_RANK": number, "MASTER_ADDR": "127.0.0.1"}
        sizes = {"WORLD_SIZE": self._size, "LOCAL_WORLD_SIZE": self._size, "MASTER_PORT": port}
        place |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "none"}
        return {**place, **sizes} if self._size > 1 else {}

    def _rank(self, number, attempt, port):
        if self._signals:
            self._signals.uninstall()
        atexit._clear()
        os.environ.update({k: str(v) for k, v in self.variables(number, port).items()})
        sys.argv = self._words + self.restart_args * (attempt > 0)
        sys.path.insert(0, os.getcwd())
        # A new process would not share its generators with any other.
        sys.modules["torch"].seed()
        sys.modules["numpy"].random.seed()
        random.seed()
        if self._probe:
            os.environ.update(rank_variables(os.environ, self._probe, attempt))
            sys.path.insert(0, str(self._probe))
            runpy.run_path(str(self._probe / "sitecustomize.py"))
        return play(self._words[0])

    def poll(self):
        for pid in [pid for pid, code in self._codes.items() if code is None]:
            ended, status = os.waitpid(pid, os.WNOHANG)
            self._codes[pid] = os.waitstatus_to_exitcode(status) if ended else None
        workers = [Worker(pid, n, code) for n, (pid, code) in enumerate(self._codes.items())]
        codes = set(self._codes.values())
        running = Outcome.SUCCEEDED if codes == {0} else Outcome.RUNNING
        return Outcome.FAILED if any(codes) else running, workers

    def note_ending(self, verdict):
        pass

    def release(self):
        self.poll()


def _watched(words, options, ranks):
    given = {}
    for option in options:
        flag, _, value = flags.for_argparse([option])[0].partition("=")
        given[flag] = value
    Saver._draw = lambda *_: None  # a page costs more than a whole job
    try:
        loaded = settings.load(given, os.environ)
        signals, reaper = Signals(), Reaper()
        context = RunContext(Mode.TORCHRUN, loaded, words, signals)
        with context, probe_folder.guarded_folder() as probe:
            job = ForkedJob(ranks, probe, signals, words, loaded.max_restarts)
            job.restart_args = list(loaded.restart_args)
            return Watchdog(context, Target(job, reaper, Heartbeats(probe))).run()
    except UsageError as error:
        print(error, file=sys.stderr)
        return Exit.USAGE


def _plain(words, ranks):
    job = ForkedJob(ranks, None, None, words)
    job.start(0)
    wait_for(lambda: job.poll()[0] is not Outcome.RUNNING, limit=3600)
    return int(job.poll()[0] is Outcome.FAILED)


def _serve_one(request):
    os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["env"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in ((1, request["out"]), (2, request["err"])):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    exec(request["prelude"], {})
    if request["options"] is None:
        return _plain(request["words"], request["ranks"])
    return _watched(request["words"], request["options"], request["ranks"])


def _supervise(request):
    """Stands between the server and the job, to leave the job's pid and exit code in files."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = fork(lambda: _serve_one(request))
    Path(f"{request['out']}.pid").write_text(f"{pid}\n")
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    Path(f"{request['out']}.code").write_text(f"{code}\n")
    return 0


def _serve(modules):
    warm_up("numpy.random", "torch.distributed.fsdp", *modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A `for` loop's variable would be on each script's stack, and tell its calls apart.
    while _serve_next():
        pass


def _serve_next():
    line = sys.stdin.readline()
    return line and fork(functools.partial(_supervise, json.loads(line)))


_lock = threading.Lock()


@functools.cache
def _server(modules):
    command = [sys.executable, "-u", "-m", "tests.support.warm", *modules]
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, stdin=subprocess.PIPE, text=True, cwd=ROOT, env=variables)


class _Process:
    """The part of Popen that tests use."""

    stdin = contextlib.ExitStack()

    def __init__(self, out):
        self._out = out
        self.pid = wait_for(lambda: self._read("pid"))

    def _read(self, suffix):
        path = Path(f"{self._out}.{suffix}")
        text = path.read_text() if path.exists() else ""
        return int(text) if text.endswith("\n") else None

    @property
    def returncode(self):
        return self._read("code")

    def poll(self):
        return self.returncode

    def wait(self, limit=120):
        wait_for(lambda: self.returncode is not None, limit)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


class WarmRun(Run):
    """`options` are ddpwatch's, as `--flag=value`; with None, the job runs without ddpwatch.

    `modules` are imported beforehand. `prelude` is code that runs in the watchdog's process.
    """

    def __init__(self, folder, words, options, ranks=1, env=None, modules=(), prelude=""):
        self._request = {"words": words, "options": options, "ranks": ranks, "prelude": prelude}
        self._modules = tuple(modules)
        super().__init__(folder, words, {**QUIET, **(env or {})})

    def _start(self, command, popen):
        places = {"folder": self.folder, "out": self._out, "err": self._err}
        request = {**self._request, **{k: str(v) for k, v in places.items()}, "env": self.env}
        self._out.touch()
        self._err.touch()
        with _lock:
            print(json.dumps(request), file=_server(self._modules).stdin, flush=True)
        return _Process(self._out)

    def processes(self):
        """A fork's environment does not show in /proc, but its session does."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                is_ours = os.getsid(process.pid) == self.process.pid
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


if __name__ == "__main__":
    _serve(sys.argv[1:])
