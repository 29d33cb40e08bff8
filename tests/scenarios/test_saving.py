"""Saving an incident when the disk, the folder or the page fails."""

import json
import os
import shutil
import sys

import pytest

from tests.support.harness import wait_for
from tests.support.jobs import ended

pytestmark = pytest.mark.page_process

# Attempt 0 goes on until it is told to fail. Attempt 1 fails at once.
SCRIPT = """
    import select, sys, ddpwatch
    print("attempt", ddpwatch.attempt(), flush=True)
    while not ddpwatch.attempt() and not select.select([sys.stdin], [], [], 0.05)[0]:
        ddpwatch.heartbeat()
    raise ValueError("the end")
"""


def start(launch, *flags):
    run = launch.run(SCRIPT, "--max-restarts=1", *flags)
    run.await_output("attempt 0")
    run.await_event("job_started")
    return run, next(launch.folder.glob("ddpwatch-runs/*"))


def link(path, target):
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(target)


def test_a_full_disk_gives_one_warning_and_the_verdict(launch):
    run, folder = start(launch, "--log-format=console")
    for number in (1, 2):
        link(folder / f"incident-{number}/.stacks.txt", "/dev/full")
    run.type("\n")
    run.finish(1)
    (warning,) = run.events("write_failed")
    assert "No space left" in warning["message"]
    assert run.stderr.count("(not saved: No space left on device)") == 2
    assert run.stderr.count("ddpwatch: crash: rank 0 raised ValueError") == 2


def test_a_deleted_folder_gives_one_warning_and_incidents_are_still_saved(launch):
    run, folder = start(launch)
    shutil.rmtree(folder.rename(launch.folder / "trash"))
    wait_for(lambda: "write_failed" in run.stderr)
    run.type("\n")
    ended(run, 1)
    assert run.stderr.count("write_failed") == 1
    assert len(list(folder.glob("incident-*/report.html"))) == 2
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_page_that_blocks_delays_no_restart_and_the_hook_waits_for_it(launch):
    hook = launch.script(
        "import json, os, sys\nprint(json.dumps(os.listdir(sys.argv[1])), file=open('seen', 'a'))",
        "hook.py",
    )
    run, folder = start(launch, f"--on-incident={sys.executable} {hook}")
    os.mkfifo(launch.folder / "pipe")
    link(folder / "incident-1/.report.html", launch.folder / "pipe")
    run.type("\n")
    run.await_output("attempt 1")
    wait_for(lambda: len(run.events("rank_crashed")) == 2)
    assert not (launch.folder / "seen").exists()
    assert "the end" in (launch.folder / "pipe").read_text()
    ended(run, 1)
    listings = [json.loads(line) for line in (launch.folder / "seen").read_text().splitlines()]
    assert [sorted(names) for names in listings] == [
        ["incident.json", "report.html", "stacks.txt"]
    ] * 2


def test_a_page_that_fails_gives_one_warning_and_costs_no_evidence(launch):
    run, folder = start(launch)
    link(folder / "incident-1/.report.html", "/dev/full")
    run.type("\n")
    ended(run, 1)
    (warning,) = run.events("write_failed")
    assert "report.html (No space left on device)" in warning["message"]
    assert sorted(os.listdir(folder / "incident-1")) == ["incident.json", "stacks.txt"]
    assert (folder / "incident-2/report.html").exists()


def test_a_write_that_blocks_holds_up_neither_restart_nor_exit(launch):
    run, folder = start(launch)
    os.mkfifo(launch.folder / "pipe")
    link(folder / "incident-1/.stacks.txt", launch.folder / "pipe")
    run.type("\n")
    run.finish(1)
    (warning,) = run.events("write_failed")
    assert "no answer from the disk" in warning["message"]
    assert len(run.events("rank_crashed")) == 2
