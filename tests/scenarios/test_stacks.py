"""`ddpwatch dump`, and stacks where ptrace is denied."""

import os
import re
import shutil
import sys

import pytest

from tests.support.harness import wait_for
from tests.support.jobs import ended, job, marked

# An undumpable process can't be traced by its own user, just as under Yama or seccomp.
UNDUMPABLE = "import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"


def unprivileged(launch, *words):
    """Root with no capabilities is refused whatever an ordinary user is."""
    if os.geteuid():
        return launch.ddpwatch(*words)
    if not shutil.which("setpriv"):
        pytest.skip("needs util-linux's setpriv to drop root's capabilities")
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    return launch.command(*drop, sys.executable, "-m", "ddpwatch", *words)


def test_dump_finds_the_odd_rank_from_the_launcher_or_from_any_rank(launch):
    body = """
        say(f"is {os.getpid()}")
        if RANK == 1:
            threading.Event().wait()
        dist.barrier()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    hung = launch.command(*torchrun, launch.script(job(body)))
    pids = [hung.await_output(rf"rank {rank} is (\d+)")[1] for rank in range(3)]
    for pid in (hung.process.pid, pids[2]):
        dump = launch.ddpwatch("dump", pid)
        dump.process.wait()
        if "ptrace is denied" in dump.stderr:
            pytest.skip("this user may not trace processes")
        wait_for(lambda pid=pid: "=== ranks 0, 2" in launch.ddpwatch("dump", pid).finish(0).stdout)
        said = launch.runs[-1].stdout
        assert re.search(r"stacks part in train.py, rank 1 is in `wait` .* in `barrier`", said)
        assert said.endswith("odd one out: rank 1\n")
        assert (
            said.index("=== rank 1 ")
            < said.index("threading.Event().wait()")
            < said.index("=== ranks")
        )
    assert hung.process.poll() is None


def test_dump_says_how_to_allow_ptrace(launch):
    hung = launch.command(sys.executable, "-c", UNDUMPABLE + "print('up', flush=True); input()")
    hung.await_output("up")
    assert "SYS_PTRACE" in unprivileged(launch, "dump", hung.process.pid).finish(1).stderr


@pytest.mark.parametrize(
    "hang",
    [
        "time.sleep(999)  # here",
        (
            "libc = ctypes.PyDLL(None); mutex = ctypes.create_string_buffer(64);"
            " libc.pthread_mutex_lock(mutex)\nlibc.pthread_mutex_lock(mutex)  # here"
        ),
    ],
    ids=["asleep", "holding the GIL"],
)
def test_a_watched_job_has_stacks_without_ptrace(launch, hang):
    script = launch.script(
        UNDUMPABLE
        + "import os, time\nif not os.fork():\n    time.sleep(998)\ntime.sleep(1)\n"
        + hang
        + "\n"
    )
    run = unprivileged(launch, "--hang-timeout=3", "run", "--", sys.executable, script)
    assert marked(ended(run, 124))
    (child,) = run.incidents()[0]["ranks"][0]["children"]
    assert child["threads"][0]["frames"][0]["code"] == "time.sleep(998)"
