"""--metrics: the pages, the address, the watchdog's own health, and the files for Prometheus."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import threading
import time

import pytest
import yaml

from ddpwatch.model import EventName, GpuEvent, GpuSample, Throttle, UsageError
from ddpwatch.report.status import liveness, metrics, server
from tests.support.harness import ROOT, free_port, wait_for
from tests.support.scraping import get, scrape
from tests.support.status import staged

MONITORING = ROOT / "launch/monitoring"
GPUS = (GpuSample(0, "GPU-a", temperature_c=94, throttle=(Throttle.THERMAL,)), GpuSample(1))
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is missing")


@pytest.fixture
def stage(tmp_path, monkeypatch):
    port = free_port()
    with staged(tmp_path, monkeypatch, metrics=("127.0.0.1", port)) as stage:
        stage.port = port
        stage.start()
        stage.train(4, gpus=GPUS, gpu_uuids=("a",))
        yield stage


def test_what_is_known_is_served_and_what_is_not_is_absent(stage):
    stage.events.emit(GpuEvent(EventName.GPU_HOT, "hot", gpu_index=0))
    stage.stall(30, gpus=GPUS)
    stage.judge("stall_detected", "report")
    found = scrape(stage.port)
    expected = {
        "rank_steps_total{rank=1}": 4,
        "state{state=stalled}": 1,
        "state{state=running}": 0,
        "stall_seconds{}": 30,
        "lost_seconds_total{}": 30,
        "culprit{cause=holdout_blocked,rank=1,tier=silent}": 1,
        "gpu_temperature_celsius{gpu=0,uuid=GPU-a}": 94,
        "gpu_throttled{gpu=0,uuid=GPU-a}": 1,
        "gpu_alarm{alarm=gpu_hot,gpu=0,uuid=GPU-a}": 1,
        "gpu_temperature_celsius{gpu=1,uuid=}": None,
        "rank_last_collective{rank=1}": None,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert get(stage.port, "/healthz?x=1") == (200, "ok\n")
    assert json.loads(get(stage.port, "/status")[1])["verdict"]["culprits"] == [1]
    assert get(stage.port, "/events.jsonl")[0] == 404
    stage.events.emit(
        GpuEvent(EventName.GPU_RECOVERED, "cool", gpu_index=0, cleared=EventName.GPU_HOT)
    )
    assert scrape(stage.port)["gpu_alarm{alarm=gpu_hot,gpu=0,uuid=GPU-a}"] == 0
    stage.now += metrics.MAX_READING_AGE_S
    assert not [name for name in scrape(stage.port) if name.startswith(("rank_", "gpu_"))]


def test_idle_and_garbled_clients_shut_nobody_out_and_print_nothing(stage, capsys):
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(socket.create_connection(("127.0.0.1", stage.port), 60))
            for _ in range(server.MAX_CLIENTS + 1)
        ]
        assert clients[0].recv(1) == b""
        clients[-1].sendall(b"\x16\x03\x01 not http\r\n\r\n")
        assert b"400" in clients[-1].makefile("rb").read()
        assert get(stage.port, "/healthz")[0] == 200
    assert capsys.readouterr().err == ""


def test_a_busy_port_is_refused_and_leaves_no_folder(stage, tmp_path, monkeypatch):
    for host in ("127.0.0.1", ""):
        with pytest.raises(UsageError, match=r"--metrics: .*already in use\); choose a free port"):
            staged(tmp_path / "b", monkeypatch, metrics=(host, stage.port)).__enter__()
    assert not list((tmp_path / "b").iterdir())


def test_a_host_that_is_no_name_or_has_no_address(monkeypatch):
    with pytest.raises(UsageError, match=r"a\.\.b:9 \(not a host name\); name an address"):
        server.MetricsServer(("a..b", 9), None, None)

    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(UsageError, match=r"not known\); name an address"):
        server.MetricsServer(("elsewhere", 9), None, None)


def test_healthz_fails_while_the_loops_thread_is_blocked(monkeypatch):
    monkeypatch.setattr(server, "LIVENESS_POLL_S", 0.02)
    monkeypatch.setattr(liveness, "UNHEALTHY_AFTER_S", 0.1)
    port, up, freed, done = free_port(), *(threading.Event() for _ in range(3))

    def loop():
        with contextlib.closing(server.MetricsServer(("127.0.0.1", port), None, lambda: 0)):
            up.set()
            freed.wait()
            while not done.is_set():  # a wait between ticks
                time.sleep(0.001)

    threading.Thread(target=loop, daemon=True).start()
    assert up.wait(60)
    wait_for(lambda: get(port, "/healthz")[0] == 503)
    freed.set()
    wait_for(lambda: get(port, "/healthz")[0] == 200)
    done.set()


@pytest.mark.parametrize(
    ("cores", "ticks", "gap_s", "problem"),
    [
        (0.0001, False, 1, None),  # an hour of rendezvous
        (1, True, 1, None),
        (0, False, 3600, None),  # the whole process was suspended
        (0, False, 1, "blocked"),
        (1, False, 1, "spinning"),
    ],
)
def test_loop_liveness(cores, ticks, gap_s, problem):
    loop = liveness.LoopLiveness(0, 0)
    for now in range(gap_s, 3601, gap_s):
        loop.sample(now, now * cores, now if ticks else None)
    assert loop.problem == (problem and f"the watchdog's loop has been {problem} for 3600 s")


def test_rules_dashboard_and_manual_name_only_metrics_that_exist(stage):
    served = set(re.findall(r"# TYPE (\w+)", get(stage.port, "/metrics")[1]))
    for name in ("alerts.yml", "dashboard.json"):
        assert set() < set(re.findall(r"ddpwatch_\w+", (MONITORING / name).read_text())) <= served
    assert set(re.findall(r"ddpwatch_\w+", (ROOT / "docs/metrics.md").read_text())) == served


@needs_promtool
def test_promtool_accepts_the_page(stage):
    page = get(stage.port, "/metrics")[1]
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


@needs_promtool
def test_promtool_tests_every_rule():
    subprocess.run(["promtool", "test", "rules", "alerts.test.yml"], cwd=MONITORING, check=True)
    [group] = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    cases = yaml.safe_load((MONITORING / "alerts.test.yml").read_text())["tests"]
    tried = {(c["alertname"], bool(c["exp_alerts"])) for t in cases for c in t["alert_rule_test"]}
    assert tried == {(rule["alert"], fires) for rule in group["rules"] for fires in (True, False)}
