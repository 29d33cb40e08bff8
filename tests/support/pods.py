"""A pod without Kubernetes: a shared folder, a sidecar, and a trainer with only PYTHONPATH."""

import sys
import textwrap

from tests.support.harness import DDPWATCH, ROOT, Run, free_port, wait_for

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
HANG = "train(999)\ntime.sleep(999)  # here\n"
_TORCHLESS = """\
import os, re, select, signal, subprocess, sys, time

def train(seconds):
    \"""Until the time is up, or a line is typed.\"""
    end = time.monotonic() + seconds
    while time.monotonic() < end and not select.select([0], [], [], 0.05)[0]:
        sys.modules["_ddpwatch_probe"].heartbeat()

"""


def torchless(body):
    return _TORCHLESS + textwrap.dedent(body)


class Pod:
    """Each has a folder of its own, so `sidecar.events()` and `.incidents()` are that pod's."""

    def __init__(self, launch, name="pod"):
        self._launch, self.folder = launch, launch.folder / name
        self.folder.mkdir(exist_ok=True)
        self.volume, self.termination_log = self.folder / "volume", self.folder / "termination-log"
        self.beats = self.volume / "beats"
        self.command(*DDPWATCH, "install-probe", self.volume, env={"PYTHONPATH": ROOT}).finish(0)

    def command(self, *words, env=None, **popen):
        self._launch.runs.append(Run(self.folder, words, env, self._launch.cold, **popen))
        return self._launch.runs[-1]

    def sidecar(self, *flags, under=(), env=None):
        """Returns once it is watching. `under` is a command that runs it, such as unshare."""
        env = {"PYTHONPATH": ROOT, "DDPWATCH_TERMINATION_LOG": self.termination_log, **(env or {})}
        run = self.command(*under, *DDPWATCH, *flags, "sidecar", self.volume, env=env)
        wait_for(lambda: "sidecar_started" in run.stderr or run.process.poll() is not None)
        assert run.process.poll() is None, run.stderr
        return run

    def trainer(self, *words, env=None, **popen):
        return self.command(*words, env={"PYTHONPATH": self.volume, **(env or {})}, **popen)

    def torchrun(self, script, *flags, ranks=2, under=(), env=None):
        """Plain torchrun. Without `flags`, on one node."""
        flags = flags or ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        words = [f"--nproc-per-node={ranks}", *flags, self.script(script)]
        return self.trainer(*under, *TORCHRUN, *words, env=env)

    def script(self, script):
        return self._launch.script(script, self.folder / "train.py")

    def lone(self, body, python=sys.executable, under=()):
        """A trainer without torch: one process, in which `train(seconds)` makes progress."""
        return self.trainer(*under, python, self.script(torchless(body)))


def clean(sidecar):
    errors = sidecar.events("watchdog_error") + sidecar.events("probe_error")
    assert not errors, errors


def missing(sidecar):
    return [event["missing"] for event in sidecar.events("sidecar_limited")]


def finished(sidecar, attempt=0):
    """The exit code that the sidecar gives this life of the trainer, once it is over."""

    def found():
        assert sidecar.process.poll() is None, sidecar.stderr
        return [event for event in sidecar.events("job_finished") if event["attempt"] == attempt]

    return wait_for(found)[0]["exit_code"]
