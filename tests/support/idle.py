"""What tests ask of a run that is idle."""

import json
from pathlib import Path

from ddpwatch.report.run_folder import STATUS, STATUS_REQUEST
from tests.support.harness import wait_for


def status(folder):
    """The latest status of the one run under `folder`, which is asked for a newer one."""
    for path in Path(folder).glob(f"ddpwatch-runs/*/{STATUS}"):
        found = json.loads(path.read_text())
        if found["state"] != "finished":
            path.with_name(STATUS_REQUEST).touch()
        return found
    return None


def stays_idle(folder, seconds, waits_for, *, so_far=False):
    """Returns once the run has been idle for that much longer, or that long `so_far`."""
    first = wait_for(lambda: status(folder))["totals"]
    until_s = seconds + (0 if so_far else first["paused_s"])

    def long_enough():
        now = status(folder)
        assert now["state"] != "finished", now["events"]
        assert all(now["totals"][count] == first[count] for count in ("stalls", "hangs"))
        return now["totals"]["paused_s"] > until_s and now["pause"]

    assert wait_for(long_enough) == f"idle, waiting for {waits_for}"
