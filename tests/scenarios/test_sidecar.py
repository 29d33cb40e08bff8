"""The sidecar, against plain torchrun."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from ddpwatch.observe.processes import procfs
from tests.support.harness import DDPWATCH, wait_for
from tests.support.jobs import blame, job, marked
from tests.support.pods import HANG, Pod, clean, finished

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


@pytest.mark.cold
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
    assert "libtorch" not in Path(f"/proc/{sidecar.process.pid}/maps").read_text()
    sidecar.process.terminate()
    sidecar.finish(143)
    clean(sidecar)
    for bystander in bystanders:
        bystander.type("\n")
        bystander.finish(0)


def test_a_crash_is_explained_though_the_sidecar_is_stopped_with_the_trainer(pod):
    body = """
        if RANK == 1:
            raise ValueError("bad batch")  # here
        train(1)
    """
    sidecar = pod.sidecar()
    trainer = pod.torchrun(job(body))
    sidecar.await_event("job_started")
    trainer.await_output("trained")
    trainer.process.wait(120)
    sidecar.process.terminate()
    sidecar.finish(143)
    assert blame(sidecar.verdict) == ("crash", "exception", [1])
    assert marked(sidecar.verdict)
    assert [event["exit_code"] for event in sidecar.events("job_finished")] == [1]
    assert "rank 1 raised ValueError: bad batch" in pod.termination_log.read_text()
    assert "rank_crashed" in sidecar.stderr
    clean(sidecar)


def test_a_deleted_pod_is_no_crash(pod):
    sidecar = pod.sidecar()
    trainer = pod.torchrun("import time; time.sleep(999)", env={"RANK": 5})  # as in a PyTorchJob
    sidecar.await_event("job_started")
    assert psutil.Process(trainer.process.pid).children()
    trainer.process.terminate()
    assert finished(sidecar) == 143
    assert not sidecar.incidents()
    assert not pod.termination_log.exists()


def test_a_shell_goes_on_after_a_crash(pod):
    sidecar = pod.sidecar()
    shell = ["sh", "-c", '"$@" || { echo cleaning up; read word; read word; exit 3; }', "sh"]
    trainer = pod.lone("train(999); 1 / 0", under=shell)
    sidecar.await_event("job_started")
    trainer.type("\n")
    assert finished(sidecar) == 1
    trainer.type("\n")
    trainer.finish(3)


def test_the_trainer_outlives_its_sidecars_and_the_last_one_still_ends_it(pod):
    first = pod.sidecar()
    failing = pod.lone("train(999); sys.exit(1)")
    first.await_event("job_started")
    failing.type("\n")
    assert finished(first) == 1
    trainer = pod.lone(HANG)
    wait_for(lambda: len(first.events("job_started")) == 2)
    assert "another sidecar" in pod.command(*DDPWATCH, "sidecar", pod.volume).finish(2).stderr
    first.process.send_signal(signal.SIGUSR1)
    first.process.terminate()
    first.finish(143)

    second = pod.sidecar()
    wait_for(lambda: len(second.events("job_started")) == 3)
    second.process.kill()
    second.process.wait()
    assert trainer.process.poll() is None
    trainer.type("\n")
    last = pod.sidecar("--hang-timeout=1")
    trainer.finish(-signal.SIGTERM)
    assert finished(last, attempt=1) == 124
    assert marked(last.verdict)


def test_an_ending_that_a_sidecar_began_is_finished_by_the_next(pod):
    sidecar = pod.sidecar("--hang-timeout=1")
    body = f"""
        if "LOCAL_RANK" not in os.environ:
            subprocess.run([sys.executable, __file__], env={{**os.environ, "LOCAL_RANK": "0"}})
            sys.exit(0)
        signal.signal(signal.SIGTERM, lambda *_: os.kill({sidecar.process.pid}, 9) or os._exit(0))
        train(999)
        time.sleep(999)
    """
    trainer = pod.lone(body)
    sidecar.await_event("job_started")
    trainer.type("\n")
    sidecar.finish(-signal.SIGKILL)
    assert psutil.Process(trainer.process.pid).status() == psutil.STATUS_STOPPED
    wait_for(lambda: len(trainer.processes()) == 1)
    pod.sidecar()
    trainer.finish(-signal.SIGKILL)


def test_on_hang_report_leaves_the_trainer_and_the_verdict(pod):
    sidecar = pod.sidecar("--hang-timeout=1", "--on-hang=report")
    trainer = pod.lone("train(0.6); input()")
    assert sidecar.await_event("hang_detected")["action"] == "report"
    sidecar.process.terminate()
    sidecar.finish(143)
    assert "ddpwatch: silent: rank 0" in pod.termination_log.read_text()
    trainer.type("\n")
    trainer.finish(0)


def test_bad_files_neither_harm_a_bystander_nor_hide_the_trainer(pod):
    precious = pod.folder / "precious"
    precious.write_text("kept")
    locker = "import fcntl; f = open('locked', 'w'); fcntl.lockf(f, fcntl.LOCK_EX);" + IDLE[-1]
    bystander = pod.command(sys.executable, "-c", locker)
    bystander.await_output("up")
    pid = bystander.process.pid
    name = f"{pid}-{procfs.stat(pid).started}"
    forged = {"at": time.monotonic(), "rank": 0, "world": 1, "steps": 9, "job": name}
    for stem in (name, f"{pid}-1"):  # its own name, and a stale one with its pid
        (pod.beats / f"{stem}.beat").write_text(json.dumps(forged))
        (pod.beats / f"{stem}.stack").touch()
    (pod.folder / "locked").rename(pod.beats / f"{name}.lock")
    with (pod.beats / "7-7.beat").open("wb") as huge:
        huge.truncate(1 << 36)
    (pod.beats / "8-8.beat").write_bytes(b"[" * 100_000)
    (pod.beats / "9-9.beat").mkdir()
    for fifo in ("10-10.beat", "10-10.lock", "request.json"):
        os.mkfifo(pod.beats / fifo)
    for link in ("11-11.beat", "11-11.lock", "request.tmp"):
        (pod.beats / link).symlink_to(precious)

    trainer = pod.lone("print('up', flush=True)\n" + HANG)
    trainer.await_output("up")
    sidecar = pod.sidecar("--hang-timeout=1")
    sidecar.await_event("job_started")
    # Now the forgery claims to be of the trainer's own job, and the request is tampered with.
    (launcher,) = json.loads((pod.beats / "request.json").read_text())["launchers"]
    (pod.beats / f"{name}.beat").write_text(json.dumps({**forged, "rank": 1, "job": launcher}))
    (pod.beats / "link").symlink_to(precious)
    (pod.beats / "link").replace(pod.beats / "request.json")
    trainer.type("\n")
    trainer.finish(-signal.SIGTERM)
    assert finished(sidecar) == 124
    assert [rank["pid"] for rank in sidecar.incidents()[0]["ranks"]] == [trainer.process.pid]
    assert precious.read_text() == "kept"
    bystander.type("\n")
    bystander.finish(0)
    clean(sidecar)
