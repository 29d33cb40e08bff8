"""The released exit codes, routes, metrics, events and files, from real runs."""

import json
import signal

import pytest

from tests.promises import PROMISED, STORED_RUN, field_names
from tests.support.harness import free_port, wait_for
from tests.support.jobs import job
from tests.support.nvml import StandIn
from tests.support.scraping import get, scrape

FAULTS = job("""
    if os.environ["DDPWATCH_ATTEMPT"] == "0":
        dist.barrier() if RANK == 1 else train(1)
    elif RANK == 2:
        raise ValueError("a bad batch")
    train(1)
""")


def stored(name):
    return json.loads((STORED_RUN / name).read_text())


def test_a_run_writes_every_field_that_the_stored_run_has(launch):
    run = launch.torchrun(FAULTS, "--max-restarts=1", ranks=3).finish(1)
    names = {event["event"] for event in run.events()}
    assert names >= {
        "job_started",
        "hang_detected",
        "job_restarting",
        "rank_crashed",
        "job_summary",
    }
    for event in run.events():
        assert event.keys() >= {*PROMISED["envelope"], *PROMISED["events"].get(event["event"], ())}
    (status,) = launch.folder.rglob("status.json")
    assert field_names(json.loads(status.read_text())) >= field_names(stored("status.json"))
    for number, path in enumerate(run.incident_paths(), 1):
        old = stored(f"incident-{number}/incident.json")
        assert json.loads(path.read_text()).keys() >= old.keys()
        new = field_names(json.loads(path.read_text())["verdict"])
        assert new >= field_names(old["verdict"])
        assert {p.name for p in path.parent.iterdir()} >= {"stacks.txt", "report.html"}


def test_the_routes_and_the_metrics(launch):
    port, nvml = free_port(), StandIn(launch.folder)
    script = "import ddpwatch, time\nddpwatch.heartbeat()\nprint('up', flush=True)\ntime.sleep(600)"
    flags = f"--metrics=127.0.0.1:{port}", "--hang-timeout=2", "--on-hang=report"
    run = launch.run(script, *flags, env=nvml.env)
    run.await_event("hang_detected")
    wait_for(lambda: any(name.startswith("gpu_alarm") for name in scrape(port)))
    assert get(port, "/healthz")[0] == 200
    assert json.loads(get(port, "/status")[1]).keys() >= stored("status.json").keys()
    page, series = get(port, "/metrics")[1], scrape(port)
    for name, labels in PROMISED["metrics"].items():
        assert f"# TYPE {name} " in page
        for found in (s for s in series if s.startswith(name.removeprefix("ddpwatch_") + "{")):
            assert all(f"{label}=" in found for label in labels)
    run.process.send_signal(signal.SIGINT)
    run.finish(128 + signal.SIGINT)


def test_the_exit_code_of_a_hang_after_training(launch):
    script = job("threading.Thread(target=lambda: time.sleep(600)).start()")
    assert launch.torchrun(script, "--hang-timeout=4", ranks=1).process.wait(180) == 123


@pytest.mark.parametrize(
    ("script", "flags", "code"),
    [
        ("pass", [], 0),
        ("raise SystemExit(42)", [], 1),
        ("pass", ["--on-hang=shrug"], 2),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", [], 75),
        ("import time; time.sleep(600)", ["--hang-timeout=2"], 124),
    ],
)
def test_the_exit_codes(launch, script, flags, code):
    assert launch.run(script, *flags).process.wait(180) == code
