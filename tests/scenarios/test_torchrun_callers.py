"""What torchrun gives to those who call it: TORCHELASTIC_ERROR_FILE, and torchelastic's events."""

import json
import re

SCRIPT = """
    import os, sys, time, ddpwatch
    how = os.environ["HOW"] if os.environ["RANK"] == "1" else "train"
    def main():
        if how == "raise":
            raise ValueError("a bad batch")
        while how == "train" and os.environ["HOW"] == "raise":
            ddpwatch.heartbeat()
            time.sleep(0.05)
        time.sleep(999 * (how == "hang"))
    if how == "raise":
        from torch.distributed.elastic.multiprocessing.errors import record
        main = record(main)
    main()
"""


def outcome(launch, how, code, *flags):
    path = launch.folder / "error.json"
    env = {"HOW": how, "TORCHELASTIC_ERROR_FILE": path}
    run = launch.torchrun(SCRIPT, "--event-log-handler=console", *flags, env=env).finish(code)
    events = [json.loads(line) for line in re.findall(r'\{"name": "torchelastic.*', run.stderr)]
    states = {
        (event["source"], event["metadata"]["global_rank"]): event["metadata"]["state"]
        for event in events
    }
    return states, json.loads(path.read_text())["message"] if path.exists() else None


def test_success_logs_no_failure_and_leaves_no_error_file(launch):
    states, error = outcome(launch, "finish", 0)
    assert states == dict.fromkeys([("WORKER", 0), ("WORKER", 1), ("AGENT", None)], "SUCCEEDED")
    assert error is None


def test_the_culprits_own_error_is_passed_on(launch):
    states, error = outcome(launch, "raise", 1)
    assert (states["WORKER", 0], states["WORKER", 1]) == ("TERMINATED", "FAILED")
    assert (error["message"], error["errorCode"]) == ("ValueError: a bad batch", 1)
    assert "train.py" in error["extraInfo"]["py_callstack"]


def test_a_hang_leaves_its_verdict(launch):
    states, error = outcome(launch, "hang", 124, "--hang-timeout=1")
    assert states["WORKER", 1] == "FAILED"
    assert "rank 1 is standing still" in error["message"]
    assert int(error["extraInfo"]["timestamp"]) > 0
