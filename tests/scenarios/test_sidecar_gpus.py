"""A sidecar without the driver's library reads the GPUs through the trainer's container."""

import sys

import psutil
import pytest

from ddpwatch.observe.gpu.sampler.for_sidecar import NAME
from tests.support import nvml
from tests.support.harness import wait_for
from tests.support.nvml import StandIn, uuid_of
from tests.support.pods import Pod, clean, finished, missing, torchless

NO_CHILDREN = """
    train(999)
    try:
        os.wait()
    except ChildProcessError:
        print("finished")
"""


@pytest.fixture
def machine(tmp_path):
    return StandIn(tmp_path)


def start(pod, machine, body=NO_CHILDREN):
    return pod.trainer(sys.executable, pod.script(torchless(body)), env=machine.env)


def samplers(trainer):
    return trainer.processes(lambda process: process.name() == NAME)


def test_heat_is_seen_in_each_life_and_nothing_is_left(launch, machine):
    pod = Pod(launch)
    sidecar = pod.sidecar()
    for attempt, gpu in enumerate((1, 0)):
        machine.set(gpu, temperature=94, throttle=nvml.THERMAL)
        trainer = start(pod, machine)
        events = wait_for(lambda n=attempt: sidecar.events("gpu_throttling")[n:])
        assert events[0]["gpu_uuid"] == uuid_of(gpu)
        assert len(samplers(trainer)) == 1
        trainer.type("\n")
        assert trainer.finish(0).stdout == "finished\n"
        assert finished(sidecar, attempt) == 0
        assert wait_for(lambda trainer=trainer: not trainer.processes())
    assert sidecar.events("gpu_hot")
    assert not sidecar.events("gpu_unavailable") + sidecar.events("gpu_unresponsive")
    assert not sidecar.events("processes_left") and missing(sidecar) == []
    clean(sidecar)


def test_a_blocked_driver_harms_no_rank_and_the_sampler_ends_with_the_sidecar(launch, machine):
    pod = Pod(launch)
    machine.set(1, block=1)
    sidecar, trainer = pod.sidecar("--hang-timeout=2"), start(pod, machine)
    sidecar.await_event("gpu_unresponsive")
    sidecar.process.terminate()
    sidecar.finish(143)
    assert wait_for(lambda: not samplers(trainer))
    trainer.type("\n")
    assert trainer.finish(0).stdout == "finished\n"
    assert not sidecar.incidents()


def test_a_sampler_that_is_killed_is_started_again_and_heat_joins_the_verdict(launch, machine):
    pod = Pod(launch)
    sidecar = pod.sidecar("--hang-timeout=2")
    trainer = start(pod, machine, "train(999)\ntime.sleep(999)\n")
    (first,) = wait_for(lambda: list(pod.beats.glob("gpus-*.log")) and samplers(trainer))
    first.kill()
    psutil.wait_procs([first], 5)
    machine.set(0, temperature=94, throttle=nvml.THERMAL)
    sidecar.await_event("gpu_hot")
    trainer.type("\n")
    assert finished(sidecar) == 124
    assert "94 °C" in sidecar.verdict["gpu"]
    assert wait_for(lambda: not trainer.processes())
