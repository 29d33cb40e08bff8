"""Events, and faults in what the watchdog itself depends on."""

import json
import shutil
from datetime import datetime, timedelta

from tests.scenarios.jobs import ended, unharmed


def test_json_events_are_whole_lines_even_after_a_ranks_half_line(launch):
    script = """
        import os
        os.write(2, b"50%|#####")
        if os.environ["DDPWATCH_ATTEMPT"] == "0":
            os._exit(3)
        raise ValueError("é" * 99999)
    """
    run = launch.run(
        script,
        "--max-restarts=1",
        env={"DDPWATCH_LOG_FORMAT": "", "NCCL_TOKEN": "hunter2", "HOME_X": "y"},
    )
    ended(run, 1)
    events = run.events()
    shown = [json.loads(line) for line in run.stderr.splitlines() if line.startswith("{")]
    assert sorted(map(str, shown)) == sorted(map(str, events))
    names = [e["event"] for e in events if not e["event"].startswith("gpu_")]
    assert names == [
        "job_started",
        "rank_crashed",
        "job_restarting",
        "job_started",
        "rank_crashed",
        "job_finished",
    ]
    for event in events:
        assert {"level", "message", "run_id", "node", "attempt"} <= event.keys()
        assert datetime.fromisoformat(
            event["timestamp"].replace("Z", "+00:00")
        ).utcoffset() == timedelta(0)
        assert len(json.dumps(event)) < 8000
    environment = run.incidents()[1]["environment"]
    assert environment["NCCL_TOKEN"] == "***"
    assert "HOME_X" not in environment


def test_training_goes_on_when_the_runs_folder_and_the_probes_are_deleted(launch):
    script = """
        import os, shutil, time, ddpwatch
        input()
        shutil.rmtree(os.environ["DDPWATCH_JOB"], ignore_errors=True)
        for _ in range(100):
            ddpwatch.heartbeat()
            time.sleep(0.05)
        print("finished")
    """
    run = launch.run(script, "--hang-timeout=3")
    run.await_event("job_started")
    shutil.rmtree(run.folder / "ddpwatch-runs", ignore_errors=True)
    run.type("\n")
    unharmed(run, ranks=1)
    assert run.events("job_finished")
