"""A dead mount, a full /dev/shm, and what one ddpwatch inherits from another."""

import os
import sys

import pytest

from tests.scenarios.test_sidecar_isolation import mounted, need_namespaces
from tests.support.harness import DDPWATCH, free_port, wait_for
from tests.support.jobs import blame, ended
from tests.support.pods import torchless

# While its holder ignores SIGIO, a lease blocks every `open` of the file for 45 s.
LEASE = """
import fcntl, os, signal
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(os.open("on_mount.py", os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("held", flush=True)
input()
"""


@pytest.mark.parametrize(("line", "code"), [("ctypes.string_at(0)", 1), ("time.sleep(999)", 124)])
def test_source_on_a_dead_mount_holds_nothing_up(launch, line, code):
    launch.script(line, "on_mount.py")
    launch.command(sys.executable, "-c", LEASE).await_output("held")
    body = (
        f"import ctypes\ntrain(1)\nexec(compile({line!r}, os.path.abspath('on_mount.py'), 'exec'))"
    )
    (where,) = ended(launch.run(torchless(body), "--hang-timeout=2"), code)["where"]
    # Whoever had waited for the lease to break would have got the line.
    assert (os.path.basename(where["file"]), where["code"]) == ("on_mount.py", None)


FILL = """
    def fill():
        with open("/dev/shm/filler", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
    if os.environ["DDPWATCH_ATTEMPT"] == "0":
        train(1)
        try:
            fill()
        except OSError:
            train(2)
            time.sleep(999)
    print("finished")
"""


def with_small_shm(launch, script, *flags, more="", env=None):
    need_namespaces()
    mounts = mounted(f"mount -t tmpfs -o size=20m none /dev/shm{more}")
    words = [*DDPWATCH, *flags, "run", "--", sys.executable, launch.script(torchless(script))]
    return launch.command(*mounts, *words, env=env)


def test_a_hang_is_seen_and_restarted_though_dev_shm_has_filled(launch):
    run = with_small_shm(launch, FILL, "--hang-timeout=2", "--max-restarts=1")
    assert blame(ended(run, 0)) == ("silent", "holdout_blocked", [0])
    assert "finished" in run.stdout and not run.events("probe_missing")
    assert not list(launch.folder.glob("ddpwatch-????????"))


def test_a_job_starts_though_dev_shm_is_full(launch):
    full = "; head -c 20m /dev/zero >/dev/shm/filler"
    run = with_small_shm(launch, "print('ran')", more=full, env={"TMPDIR": "/dev/shm"})
    assert run.finish(0).stdout == "ran\n" and "Traceback" not in run.stderr


def test_a_job_that_a_hook_submits_has_its_ranks_ended(launch):
    run = launch.run(
        torchless("train(1)\ntime.sleep(999)"), "--hang-timeout=1", env={"DDPWATCH_HELPER": "1"}
    )
    assert ended(run, 124)["culprits"] == [0]


def test_two_jobs_at_one_store_leave_each_other_alone(launch):
    store, jobs = f"--store=127.0.0.1:{free_port()}", {}
    for name in ("crashes", "healthy"):
        env = {"MASTER_PORT": free_port(), "WORLD_SIZE": 2}
        script = torchless("print('up', flush=True)\ntrain(999)\nsys.exit(int(input()))")
        jobs[name] = [
            launch.within(f"{name}{n}").run(script, store, env={**env, "RANK": n}) for n in range(2)
        ]
    for run in (*jobs["crashes"], *jobs["healthy"]):
        run.await_output("up")
        # It has imported torch, and joined the store.
        wait_for(lambda run=run: run.processes(lambda p: p.net_connections()))
    jobs["crashes"][1].type("3\n")
    for run in jobs["crashes"]:
        run.finish(1)
    for run in jobs["healthy"]:
        run.type("0\n")
    for run in jobs["healthy"]:
        assert not run.finish(0).incidents()


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--dir=~nosuchuser/runs", "not a user's home"),
        ("--max-restarts=" + "9" * 5000, "not a count"),
    ],
    ids=["a home that is not there", "5,000 digits"],
)
def test_an_absurd_option_gets_one_line(launch, option, words):
    (line,) = launch.run("", option).finish(2).stderr.splitlines()
    assert words in line and len(line) < 200
