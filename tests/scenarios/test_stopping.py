"""ddpwatch stops no more harshly than torchrun, and looks once more before it does."""

import os
import signal
import sys

import pytest

from tests.scenarios.test_sidecar_isolation import OWN_PIDS, need_namespaces
from tests.support.harness import wait_for
from tests.support.pods import Pod, finished

# It needs no torch.
START = """\
import os, signal, sys, threading, time
RANK, told = int(os.environ.get("RANK", 0)), []
beat = sys.modules["_ddpwatch_probe"].heartbeat
signal.signal(signal.SIGTERM, lambda *_: told.append(True))

def train(until):
    while not until():
        beat()
        time.sleep(0.05)

def write(until):
    with open("checkpoint", "wb", buffering=0) as file:
        while not until():
            file.write(bytes(200_000))
            time.sleep(0.05)
    open("whole", "w").close()

def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end

def typed(name):
    return lambda: os.path.exists(name)

def save(*_):
    time.sleep(3)  # as it copies the weights to the host
    write(after(3))
    os._exit(1)

train(after(1.5))
"""
SAVES_WHEN_HUNG = START + "signal.signal(signal.SIGTERM, save)\nthreading.Event().wait()\n"


def is_whole(run):
    return (run.folder / "whole").exists() and not run.events("write_cut_off")


def test_a_rank_saves_after_its_peers_crash(launch):
    run = launch.torchrun(START + "RANK and sys.exit(3)\ntrain(lambda: told)\nsave()").finish(1)
    assert is_whole(run)
    assert run.verdict["culprits"] == [1]


def test_a_writer_gets_more_than_the_grace_and_a_rank_that_only_works_does_not(launch):
    body = "print('up', flush=True)\ntrain(lambda: told)\nwrite(after(5))\nprint('finished')"
    writer = launch.within("writer").torchrun(START + body, "--shutdown-timeout=2", ranks=1)
    spins = "print('up', flush=True)\nwhile True: beat()"
    worker = launch.within("worker").torchrun(START + spins, "--shutdown-timeout=2", ranks=1)
    for run in (writer, worker):
        run.await_output("up")
        run.process.terminate()
    assert "finished" in writer.finish(143).stdout and is_whole(writer)
    assert "checkpoint" in writer.events("awaiting_write")[0]["message"]
    assert not worker.finish(143, limit=25).processes()


def test_a_rank_that_stands_still_is_not_waited_for(launch):
    script = START + "while True: time.sleep(0.2)"
    run = launch.torchrun(script, "--hang-timeout=1", "--shutdown-timeout=999", ranks=1)
    assert not run.finish(124, limit=120).processes()


@pytest.mark.parametrize("how", ["it has no handler", "Ctrl+C comes again"])
def test_a_write_that_is_cut_off_is_named(launch, how):
    handler = "SIG_DFL" if how == "it has no handler" else "SIG_IGN"
    run = launch.run(START + f"signal.signal(signal.SIGINT, signal.{handler})\nwrite(bool)")
    path = run.folder / "checkpoint"
    wait_for(lambda: path.exists() and path.stat().st_size > 2 << 20)
    run.process.send_signal(signal.SIGINT)
    if handler == "SIG_IGN":
        run.await_event("awaiting_write")
        run.process.send_signal(signal.SIGINT)
    assert [event["path"] for event in run.finish(130).events("write_cut_off")] == [str(path)]


def test_the_sidecar_lets_a_hung_rank_save(launch):
    pod = Pod(launch)
    sidecar = pod.sidecar("--hang-timeout=1")
    pod.trainer(sys.executable, pod.script(SAVES_WHEN_HUNG))
    assert finished(sidecar) == 124 and is_whole(sidecar)


def test_a_launchers_probe_lets_a_hung_rank_save_in_the_sidecars_place(launch):
    need_namespaces()
    pod = Pod(launch)
    sidecar = pod.sidecar("--hang-timeout=1")
    trainer = pod.torchrun(SAVES_WHEN_HUNG, ranks=1, under=OWN_PIDS)
    trainer.finish(137)
    assert finished(sidecar) == 124 and is_whole(sidecar)
    assert sidecar.events("awaiting_write")


def test_a_rank_waits_for_a_writer_on_another_node(launch, loopback):
    """Rank 0 stands still, as in a barrier, until rank 1 has written its checkpoint."""
    (launch.folder / "node1").mkdir()
    os.mkfifo(launch.folder / "node1/whole")
    body = """
if RANK == 0:
    open("../node1/whole").read()
    print("released", flush=True)
    os._exit(1)
signal.signal(signal.SIGTERM, save)
threading.Event().wait()
"""
    runs = loopback.torchrun(START + body, "--hang-timeout=2", nodes=2)
    for run in runs:
        run.finish(124)
    assert "released" in runs[0].stdout


MOVES_AGAIN = f"""{START}
if RANK == int(os.environ.get("WORLD_SIZE", 1)) - 1:
    threading.Thread(target=write, args=[typed("enough")]).start()
    while not os.path.exists("go"):
        time.sleep(0.05)
    threading.Timer(1, lambda: open("enough", "w").close()).start()
else:
    while not os.path.exists("../node1/enough"):
        time.sleep(0.05)
train(after(6))
print("finished")
"""


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_verdict_is_withdrawn_if_the_job_moves_before_the_signal(loopback, nodes):
    runs = loopback.torchrun(MOVES_AGAIN, "--max-stall=4", "--max-restarts=1", nodes=nodes)
    runs[-1].await_event("awaiting_write")
    (runs[-1].folder / "go").touch()
    for run in runs:
        assert run.finish(0).stdout.count("finished") == 1
        assert len(run.events("verdict_withdrawn")) == len(run.events("job_started")) == 1
        assert {incident["action"] for incident in run.incidents()} == {"report"}
