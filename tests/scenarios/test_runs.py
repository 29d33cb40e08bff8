"""The morning after: `runs`, `explain` and what --notify has told, of real jobs."""

import contextlib
import json
import sys

from tests.support import servers
from tests.support.harness import free_port, wait_for
from tests.support.scraping import get

FAILS_TWICE = """
    import ddpwatch
    if ddpwatch.attempt() < 2:
        rate = {}["lr"]
"""


def listed(launch):
    return json.loads(launch.ddpwatch("runs", "--json").finish(0).stdout)


def test_the_failed_job_among_three_is_found_and_explained(launch):
    odd = "\x1b[2J[red]\udcff\n"
    words = "run", "--", sys.executable, "-c", "pass", "--api-key", "hunter2", odd
    launch.ddpwatch("--name", f"good{odd}", *words).finish(0)
    failed = launch.run(FAILS_TWICE, env={"SLURM_JOB_ID": 4242, "SLURM_JOB_NAME": "sweep"})
    failed.finish(1)
    port = free_port()
    flags = "--name=long", f"--metrics=127.0.0.1:{port}"
    victim = launch.run("print('up', flush=True); input()", *flags)
    victim.await_output("up")
    assert json.loads(get(port, "/status")[1])["job"]["command"] is None
    assert wait_for(lambda: listed(launch)[-1]["name"]) == "long"
    assert listed(launch)[-1]["live"]
    victim.process.kill()
    victim.process.wait()

    runs = listed(launch)
    assert [(run["ending"], run["exit_code"], run["job_id"]) for run in runs] == [
        ("finished", 0, None),
        ("crashed", 1, "4242"),
        ("killed", None, None),
    ]
    assert runs[0]["command"][1:5] == ["-c", "pass", "--api-key", "***"]
    table = launch.ddpwatch("runs", env={"PYTHONIOENCODING": "ascii"}).finish(0).stdout
    assert [line.isprintable() for line in table.splitlines()] == [True] * 4
    assert "hunter2" not in table
    told = launch.ddpwatch("explain", "4242").finish(0).stdout
    assert all(part in told for part in ("(sweep): crashed", "KeyError: 'lr'", "train.py:4"))
    assert f"{failed.token}.err" in told


def test_notifications_name_the_job_and_tell_how_it_ended(launch):
    slurm = {"SLURM_JOB_ID": 4242, "SLURM_JOB_NAME": "sweep", "LOGNAME": "ann"}
    with contextlib.closing(servers.Http()) as server:
        flags = f"--notify=http://{server.address}/", "--max-restarts=2", "--name=llama"
        run = launch.run(FAILS_TWICE, *flags, env=slurm).finish(0)
    verdict, ending = posts = [post.json for post in server.posts]
    assert (verdict["action"], ending["outcome"], ending["exit_code"]) == ("restart", "finished", 0)
    assert "recovered and finished" in ending["text"]
    for post in posts:
        assert (post["user"], post["job_id"], post["job_name"]) == ("ann", "4242", "sweep")
        assert all(part in post["text"] for part in ("llama", "ann", "4242 (sweep)", "train.py"))
    assert not run.events("hook_failed")
