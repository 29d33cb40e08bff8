"""A job ends with its watchdog, and with nothing else on the machine."""

import json
import os
import signal

import pytest

from tests.support.harness import wait_for

BLOCKED_LOADER = """
    import os, subprocess, time, torch

    def load(batch):
        # An orphan that has none of the job's variables.
        token = "TEST_MARK=" + os.environ["TEST_MARK"]
        subprocess.run(["env", "-i", token, "sh", "-c", "sleep 999 &"] if ORPHAN else ["true"])
        print("loading", os.environ["DDPWATCH_JOB"], flush=True)
        time.sleep(999)  # so it never notices that its parent has gone

    next(iter(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=load)))
"""
STEADY = """
    import os, time, ddpwatch
    print("up", os.getpid(), flush=True)
    while not os.path.exists("enough"):
        ddpwatch.heartbeat()
        time.sleep(0.05)
"""


@pytest.mark.parametrize("flags", [[], ["--run-path", "--start-method=fork"]])
def test_no_rank_or_loader_worker_outlives_a_killed_watchdog(launch, flags):
    script = BLOCKED_LOADER.replace("ORPHAN", str(not flags))
    run = launch.torchrun(script, *flags, ranks=1, start_new_session=True)
    scratch = run.await_output(r"loading (.*)\n")[1]
    assert len(run.processes()) >= 3
    os.killpg(run.process.pid, signal.SIGKILL)
    assert wait_for(lambda: not run.processes() and not os.path.exists(scratch))


def test_two_jobs_with_one_dir_never_touch_each_other(launch):
    steady = launch.run(STEADY, "--dir=runs", "--max-restarts=1")
    pid = steady.await_output(r"up (\d+)\n")[1]
    script = "import time\nprint('up', flush=True)\ntime.sleep(999)\n"
    hung = launch.run(script, "--dir=runs", "--max-restarts=1", "--hang-timeout=1").finish(124)
    killed = launch.run(script, "--dir=runs")
    killed.await_output("up")
    killed.process.kill()
    wait_for(lambda: not killed.processes())
    (launch.folder / "enough").touch()
    assert steady.finish(0).stdout == f"up {pid}\n"

    folders = sorted((launch.folder / "runs").iterdir())
    for folder in folders:
        lines = (folder / "events.jsonl").read_text().splitlines()
        assert {json.loads(line)["run_id"] for line in lines} == {folder.name}
    assert sorted(len(list(folder.glob("incident-*"))) for folder in folders) == [0, 0, 2]
    assert int(pid) not in [rank["pid"] for i in hung.incidents() for rank in i["ranks"]]
