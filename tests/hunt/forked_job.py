"""A job whose ranks are forks of the hunter. It has no launcher: programs make their own worlds."""

import atexit
import functools
import os
import runpy
import sys
import threading
import traceback

from ddpwatch.jobs.job import rank_variables
from ddpwatch.model import Outcome, Worker
from tests.support.forks import reseed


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


class ForkedJob:
    signal_grace_s, rendezvous, max_restarts = 30.0, None, 0

    def __init__(self, size, probe, signals):
        self._size, self._probe, self._signals = size, probe, signals

    def start(self, attempt):
        pids = [fork(functools.partial(self._rank, n, attempt)) for n in range(self._size)]
        self._codes = dict.fromkeys(pids)

    def _rank(self, number, attempt):
        self._signals.uninstall()
        atexit._clear()
        reseed()
        os.environ.update(rank_variables(os.environ, self._probe, attempt), RANK=str(number))
        sys.argv = ["train.py"]
        sys.path[:0] = str(self._probe), os.getcwd()
        runpy.run_path(str(self._probe / "sitecustomize.py"))
        return play("train.py")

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
