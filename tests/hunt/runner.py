"""Runs programs under the real watchdog, with real ranks. All are forks of this warm process."""

import atexit
import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil

from ddpwatch.diagnose import gate
from ddpwatch.jobs import probe_folder
from ddpwatch.jobs.reaper import Reaper
from ddpwatch.jobs.signals import Signals
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.report.incidents.saver import Saver
from ddpwatch.settings import Settings
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.run import Watchdog
from tests.hunt import render
from tests.hunt.forked_job import ForkedJob, fork, play
from tests.support import forks, nccl

HEALTHY_LIMIT_S, FAULTY_LIMIT_S = 120.0, 25.0
BLOCKED_S = 5.0  # --hang-timeout for a rank that blocks, which is no deadlock


def warm_up():
    os.environ["STAND_IN_RESTS"] = "1"
    forks.warm_up("numpy.random", "fsspec.asyn", "tqdm", "wandb")
    if nccl.AVAILABLE:
        sys.path.append(str(nccl.folder()))
        with tempfile.TemporaryDirectory() as scratch:
            nccl.environment(scratch)  # compiles its library once


def _play_outsider(name):
    atexit._clear()
    os.environ["RANK"] = name
    return play("train.py")


def _watch(program, folder, without):
    os.setsid()
    os.chdir(folder)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    text, parties = render.source(program)
    Path("train.py").write_text(text)
    os.environ.update(nccl.environment(folder) if program.on_nccl else {"CUDA_VISIBLE_DEVICES": ""})
    gate.PRINCIPLES.pop(without, None)
    Saver._draw = lambda *_: None  # a page costs more than a whole program
    # Started before the watchdog, so they are not the job's.
    outsiders = [fork(lambda name=name: _play_outsider(name)) for name in parties]
    settings = Settings(hang_timeout_s=BLOCKED_S if program.fault == "block" else None)
    try:
        signals, reaper = Signals(), Reaper()
        context = RunContext(Mode.COMMAND, settings, ["train.py"], signals)
        with context, probe_folder.guarded_folder() as probe:
            job = ForkedJob(len(program.places()), probe, signals)
            return Watchdog(context, Target(job, reaper, Heartbeats(probe))).run()
    finally:
        for process in psutil.Process().children():
            if process.pid in outsiders:
                process.kill()


@dataclass
class Result:
    code: int | None  # None if the hunter had to stop it
    stdout: str
    stderr: str
    events: list[dict]

    def named(self, *names):
        return [event for event in self.events if event["event"] in names]

    @property
    def ended_after_s(self):
        """From the last progress until the job was gone, if it was ended for a hang."""
        for hang in self.named("hang_detected") if self.code == 124 else ():
            then, now = (
                datetime.fromisoformat(e["timestamp"][:-1]) for e in (hang, self.events[-1])
            )
            return hang["stalled_s"] + (now - then).total_seconds()
        return None


def _collect(folder, code):
    texts = [path.read_text() for path in folder.rglob("events.jsonl")]
    events = [json.loads(line) for text in texts for line in text.splitlines()]
    output = ((folder / name).read_text(errors="replace") for name in ("out", "err"))
    result = Result(code, *output, events)
    shutil.rmtree(folder, ignore_errors=True)
    return result


def run_all(programs, jobs, without=None):
    """Yields each program with its result, as they finish. `without` is a principle's number."""
    programs, running, stopped = iter(programs), {}, set()
    try:
        while True:
            if len(running) < jobs and (program := next(programs, None)):
                folder = Path(tempfile.mkdtemp(prefix="hunt-"))
                limit_s = FAULTY_LIMIT_S if program.fault else HEALTHY_LIMIT_S
                pid = fork(lambda p=program, f=folder: _watch(p, f, without))
                running[pid] = program, folder, time.monotonic() + limit_s
            elif not running:
                return
            time.sleep(0.05)
            for pid, (program, folder, deadline) in list(running.items()):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    del running[pid]
                    code = None if pid in stopped else os.waitstatus_to_exitcode(status)
                    stopped.discard(pid)
                    yield program, _collect(folder, code)
                elif time.monotonic() > deadline and pid not in stopped:
                    stopped.add(pid)
                    os.kill(pid, signal.SIGTERM)
    finally:
        for pid in running:
            os.kill(pid, signal.SIGTERM)
        for pid, (_, folder, _) in running.items():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
            shutil.rmtree(folder, ignore_errors=True)
