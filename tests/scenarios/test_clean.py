"""`ddpwatch clean`, on real runs and rescues that have been made to look old."""

import os
import time

from tests.support.harness import wait_for
from tests.support.rescued import EPOCHS, start

KEEP = "--rescue=kept"


def age(folder, days=40):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (time.time() - days * 86400,) * 2, follow_symlinks=False)


def clean(launch, *words, code=0):
    return launch.ddpwatch("clean", *words).finish(code)


def jobs(launch):
    return [path for path in (launch.folder / "kept").iterdir() if path.is_dir()]


def test_only_old_runs_and_rescues_go_and_only_when_told(launch):
    runs = launch.folder / "ddpwatch-runs"
    start(launch, EPOCHS, KEEP, faults="raise:0").finish(1)
    (old,) = runs.iterdir()
    for name in ("ddpwatch-runs/my-results", "kept/my-model"):
        (launch.folder / name).mkdir()
        (launch.folder / name / "status.json").write_text("{}")
    assert "nothing that has ended is older" in clean(launch, KEEP, "--yes").stdout
    age(launch.folder)
    launch.run("pass").finish(0)
    assert "nothing was deleted" in clean(launch, KEEP).stdout
    assert "needs a unit" in clean(launch, KEEP, "--older-than=30", "--yes", code=2).stderr
    assert old.exists()
    assert "deleted 2 folders" in clean(launch, KEEP, "--yes").stdout
    assert (old.exists(), len(list(runs.iterdir()))) == (False, 2)
    assert [path.name for path in (launch.folder / "kept").iterdir()] == ["my-model"]


def test_a_live_run_keeps_its_folder_and_the_old_rescue_that_it_has_loaded(launch):
    start(launch, EPOCHS, KEEP, faults="raise:0").finish(1)
    age(launch.folder / "kept")
    (job,) = jobs(launch)
    live = start(launch, EPOCHS, KEEP, "--dir=elsewhere", faults="raise:0 hang!:0")
    live.await_event("rescue_loaded")
    wait_for(lambda: time.time() - job.stat().st_mtime < 3600)
    for folder in ("ddpwatch-runs", "elsewhere"):
        clean(launch, KEEP, f"--dir={folder}", "--older-than=0", "--yes")
    assert jobs(launch) == [job]
    assert not list((launch.folder / "ddpwatch-runs").iterdir())
    assert list((launch.folder / "elsewhere").iterdir())
