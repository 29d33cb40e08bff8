"""`ddpwatch nodes`, on the events of kept runs."""

import json
import uuid
from datetime import datetime, timedelta, timezone

import pytest

from ddpwatch import cli

LOST = {"event": "gpu_fault", "level": "error", "gpu_index": 3, "gpu_uuid": "GPU-ab"}


@pytest.fixture
def keep(tmp_path):
    def keep(node, *events, days_ago=1, **started):
        stamp = (datetime.now(timezone.utc) - timedelta(days_ago)).isoformat()
        common = {"timestamp": stamp, "level": "info", "node": node, "message": "m"}
        lines = [common | event for event in ({"event": "job_started", **started}, *events)]
        (run := tmp_path / uuid.uuid4().hex).mkdir()
        text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        (run / "events.jsonl").write_text(text + '{"event":"gpu_fault", cut off')

    return keep


@pytest.fixture
def nodes(tmp_path, capsys):
    def nodes(*words):
        assert cli.dispatch(["nodes", f"--dir={tmp_path}", *words]) == 0
        said = capsys.readouterr().out
        return {record["host"]: record for record in json.loads(said)} if words else said

    return nodes


def test_faults_are_counted_by_host_and_part_until_they_expire(keep, nodes):
    keep("ash.example.com", LOST)
    keep("ash.example.com", LOST, {"event": "link_fault", "device": "mlx5_0", "port": 1})
    keep("elm", LOST, days_ago=15)
    keep("oak", {**LOST, "level": "warning"}, {"event": "node_excluded", "host": "fir"})
    keep("fir")
    keep("yew", {"event": "gpu_hot", "level": "warning", "gpu_index": 0})
    found = nodes("--json")
    assert {host: record["avoid"] for host, record in found.items()} == {
        "ash.example.com": True,
        "fir": True,
        "yew": False,
    }
    worst = found["ash.example.com"]["faults"][0]
    assert worst == {"part": "GPU 3 (GPU-ab)", "event": "gpu_fault", "count": 2}
    said = nodes()
    assert "scontrol update NodeName=ash State=DRAIN Reason=" in said
    assert "sbatch --exclude=ash,fir\n" in said


def test_a_fault_of_most_hosts_takes_at_most_half_out_of_use(keep, nodes):
    for number in range(6):
        keep(f"host{number}", LOST)
    assert sum(record["avoid"] for record in nodes("--json").values()) == 3
    assert "3 more hosts" in nodes()


def test_a_pods_faults_are_those_of_its_kubernetes_node(keep, nodes):
    keep("train-0", LOST, machine="pool-7")
    assert nodes("--json")["pool-7"]["command"] == "kubectl cordon pool-7"


def test_a_host_name_is_never_a_command_or_a_control_code(keep, nodes):
    keep("a; reboot \x1b[2J", LOST)
    said = nodes()
    assert "\x1b" not in said
    assert "scontrol" not in said


def test_sound_hosts_are_not_listed(keep, nodes):
    keep("ash")
    assert nodes() == "no hardware fault in the last 14 days, in 1 run\n"
