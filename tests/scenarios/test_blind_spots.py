"""A corrupt heartbeat, or a py-spy that is missing or hangs, costs one warning and nothing else."""

import os
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import ROOT, free_port, wait_for
from tests.support.pods import Pod, finished, torchless

CORRUPT = """
    while not sys.modules["_ddpwatch_probe"]._probe.process.is_rank:
        train(0.1)
    train(0.5)
    mailbox = sys.modules["_ddpwatch_probe"]._probe.process.mailbox
    send = mailbox.send
    mailbox.send = lambda beat: send({**beat, "steps": "many"})
    train(5)
"""
# One long C call that holds the GIL, so that only py-spy could say where the rank is.
HOLDS_THE_GIL = """
    while not sys.modules["_ddpwatch_probe"]._probe.process.is_rank:
        train(0.1)
    train(0.5)
    def give_up(*_):
        raise TimeoutError
    signal.signal(signal.SIGUSR1, give_up)
    try:
        os.symlink(str(os.getpid()), "pid")
        re.match("(a*)*b", "a" * 99)
    except TimeoutError:
        train(0.5)
"""


def under_every_launcher(launch, body, python=sys.executable, env=None):
    """Yields a pod, its watchdog and its trainer, for three jobs that run side by side."""
    env = {"PYTHONPATH": ROOT, **(env or {})}
    ddpwatch = [python, "-m", "ddpwatch", "--hang-timeout=2"]
    for name in ("run", "torchrun", "sidecar"):
        pod = Pod(launch, name)
        script = pod.script(torchless(body))
        words = {
            "run": ["--", sys.executable, script],
            "torchrun": [f"--master-port={free_port()}", script],
            "sidecar": [pod.volume],
        }
        watchdog = pod.command(*ddpwatch, name, *words[name], env=env)
        if name == "sidecar":
            watchdog.await_event("sidecar_started")
        yield pod, watchdog, pod.lone(body) if name == "sidecar" else watchdog


def ends_with_one_warning(watchdog, trainer, words):
    trainer.finish(0)
    assert trainer is watchdog or finished(watchdog) == 0
    (warning,) = (event for event in watchdog.events() if event["level"] != "info")
    assert words in warning["message"]


def warned_in_the_call(pod, watchdog):
    """Once the rank's report has gone stale, so that the watchdog has wanted py-spy."""
    mark = pod.folder / "pid"
    stale = mark.is_symlink() and time.time() - mark.lstat().st_mtime > 2.5
    return stale and watchdog.events("probe_error")


def test_a_corrupt_heartbeat(launch):
    for _, watchdog, trainer in list(under_every_launcher(launch, CORRUPT)):
        ends_with_one_warning(watchdog, trainer, "is corrupt")


@pytest.mark.parametrize(
    ("program", "words"),
    [(None, "py-spy is not installed"), ("exec /bin/sleep 6", "py-spy did not answer")],
    ids=["missing", "hung"],
)
def test_a_broken_py_spy(launch, program, words):
    venv = launch.folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    if program:
        (venv / "bin/py-spy").write_text(f"#!/bin/sh\n{program}\n")
        (venv / "bin/py-spy").chmod(0o755)
    path = f"{ROOT}:{sysconfig.get_path('purelib')}"
    env = {"PYTHONPATH": path, "PATH": venv / "bin", "PYTHONUSERBASE": venv}

    def see_through(job):
        pod, watchdog, trainer = job
        wait_for(lambda: warned_in_the_call(pod, watchdog))
        os.kill(int(os.readlink(pod.folder / "pid")), signal.SIGUSR1)
        ends_with_one_warning(watchdog, trainer, words)

    # A job that stayed in its call until the others had started would be reported as a stall.
    jobs = under_every_launcher(launch, HOLDS_THE_GIL, venv / "bin/python", env)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(see_through, jobs))
