"""The sidecar, against plain torchrun."""

import signal
import sys

import pytest

from tests.scenarios.jobs import blame, job, marked
from tests.scenarios.pods import Pod, finished

DEADLOCK = """
    say("is in attempt " + os.environ["DDPWATCH_ATTEMPT"])
    if os.environ["DDPWATCH_ATTEMPT"] == "0":
        if RANK == 1:
            subprocess.run("setsid sleep 999 &", shell=True)
            dist.barrier()  # here
        train(1)
"""
IDLE = [sys.executable, "-c", "print('up', flush=True); input()"]


@pytest.fixture
def pod(launch):
    return Pod(launch)


def clean(sidecar):
    assert not sidecar.events("watchdog_error") + sidecar.events("probe_error")


def test_a_deadlocked_trainer_is_ended_and_its_healthy_restart_is_left_alone(pod):
    bystanders = [pod.command(*IDLE), pod.trainer(*IDLE)]
    sidecar = pod.sidecar()
    shell = ["sh", "-c", '"$@" | cat; exit 0', "sh"]
    trainer = pod.torchrun(job(DEADLOCK), ranks=3, under=shell).finish(-signal.SIGKILL)
    assert finished(sidecar) == 124
    assert not trainer.processes()
    assert blame(sidecar.verdict) == ("deadlock", "collective_mismatch", [1])
    assert marked(sidecar.verdict)
    assert sidecar.incidents()[0]["action"] == "kill"
    assert "ddpwatch: deadlock: rank 1 called barrier" in pod.termination_log.read_text()

    again = pod.torchrun(job(DEADLOCK)).finish(0)
    assert again.stdout.count("is in attempt 1") == again.stdout.count("finished") == 2
    assert finished(sidecar, attempt=1) == 0
    assert len(sidecar.incidents()) == 1
    assert "libtorch" not in open(f"/proc/{sidecar.process.pid}/maps").read()  # noqa: SIM115
    sidecar.process.terminate()
    sidecar.finish(143)
    clean(sidecar)
    for bystander in bystanders:
        bystander.type("\n")
        bystander.finish(0)
