"""A real Prometheus scrapes a job, with the configuration and the rules that we ship."""

import contextlib
import json
import shutil
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.harness import ROOT, free_port, wait_for
from tests.support.jobs import job
from tests.support.nvml import THERMAL, StandIn
from tests.support.scraping import get

MONITORING = ROOT / "launch/monitoring"
# The first attempt trains until it is told to crash, and in the second rank 1 then stands still.
BODY = """
    go = torch.zeros(1)
    while not go.item():
        train(1)
        time.sleep(0.1)
        go += os.path.exists("fail" + os.environ["DDPWATCH_ATTEMPT"])
        dist.all_reduce(go)
    if RANK == 1:
        assert os.environ["DDPWATCH_ATTEMPT"] != "0"
        time.sleep(600)
    train(1)
"""


def start_prometheus(launch, target):
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (launch.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    launch.command(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    )

    def query(expression):
        with contextlib.suppress(ConnectionError):
            code, body = get(port, "/api/v1/query?" + urlencode({"query": expression}))
            assert code in (200, 503), body
            return json.loads(body)["data"]["result"] if code == 200 else []

    return query


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is missing")
def test_a_crash_a_hot_gpu_and_a_hang_reach_prometheus(launch):
    machine, target = StandIn(launch.folder), f"127.0.0.1:{free_port()}"
    query = start_prometheus(launch, target)
    flags = (f"--metrics={target}", "--max-restarts=1", "--on-hang=report", "--hang-timeout=4")
    run = launch.torchrun(job(BODY), *flags, env=machine.env)
    wait_for(lambda: query('rate(ddpwatch_rank_steps_total{rank="1"}[5s]) > 0'))
    assert not query("ALERTS")

    (run.folder / "fail0").touch()
    wait_for(lambda: query('ALERTS{alertname="DdpwatchJobRestarted", alertstate="firing"}'))
    wait_for(lambda: query("ddpwatch_rank_step_seconds and on () ddpwatch_crashes_total == 1"))
    machine.set(1, temperature=94, throttle=THERMAL)
    (run.folder / "fail1").touch()
    wait_for(lambda: query('ALERTS{alertname="DdpwatchJobStalled"}'))
    wait_for(lambda: query('ALERTS{alertname="DdpwatchGpuHot", gpu="1"}'))
    assert [found["metric"]["rank"] for found in query("ddpwatch_culprit")] == ["1"]
    assert query('ddpwatch_gpu_temperature_celsius{gpu="1"} == 94')
    assert query("ddpwatch_healthy == 1")

    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            expression = target["expr"].replace("$__rate_interval", "1m")
            assert query(expression.replace("$job", ".*").replace("$instance", ".*")), panel[
                "title"
            ]
