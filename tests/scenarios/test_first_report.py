"""What a user finds in a log file when a stall is reported, and not ended."""

import json
import re

import pytest

from tests.support.harness import wait_for
from tests.support.jobs import job

PROMPT = job("""
    def start_tracker():
        sys.stderr.write("epoch 1:  40%|####      |")
        sys.stderr.flush()
        return input("log in? ")

    if RANK == 0:
        start_tracker()
    train(1)
""")
CRASH = "import sys; sys.stderr.write('40%|####   '); sys.stderr.flush(); import os; os._exit(3)"


def test_the_first_report_is_the_whole_report_beside_its_json(launch):
    run = launch.torchrun(PROMPT)
    event = run.await_event("stall_detected")
    wait_for(lambda: "  evidence " in run.stderr)
    lines = run.stderr.splitlines()
    assert event in [json.loads(line) for line in lines if line.startswith("{")]
    readable = "\n".join(line for line in lines if not line.startswith("{"))
    for row in (
        r"^ddpwatch: no progress for \d+ s; silent: rank 0 ",
        r'^  rank 0 +train\.py:\d+  return input\("log in\? "\).*\n'
        r" +called from train\.py:\d+  start_tracker\(\)$",
        r"^  rank 1 +train\.py:\d+ .*backward\(\)  \(waiting for \d+ s\)$",
        r"^  likely +\w",
        r"^  next +if nothing changes, torch's timeout fires in 30 min\. .*--hang-timeout",
        r"^  evidence +ddpwatch-runs/.*/incident-1/$",
    ):
        assert re.search(row, readable, re.M), readable
    assert re.search(r"; rank 0 is at train\.py:\d+", event["message"])
    assert "--hang-timeout" in event["forecast"]
    run.type("yes\n")
    assert run.finish(0).stdout.count("finished") == 2


@pytest.mark.parametrize(
    ("form", "as_json", "as_text"), [("auto", 1, 1), ("json", 1, 0), ("console", 0, 1)]
)
def test_a_verdict_starts_its_own_line_in_each_format(launch, form, as_json, as_text):
    run = launch.run(CRASH, f"--log-format={form}").finish(1)
    lines = [line for line in run.stderr.splitlines() if line not in ("", "40%|####   ")]
    assert sum(line.startswith("ddpwatch: crash: ") for line in lines) == as_text
    assert sum(line.startswith("{") and "rank_crashed" in line for line in lines) == as_json
    assert as_text or all(map(json.loads, lines))
    assert not any("40%|" in line and "ddpwatch" in line for line in lines)
