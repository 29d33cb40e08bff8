import contextlib
import json
import os
import re
import resource
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch import masking
from ddpwatch.model import UsageError
from ddpwatch.report.events import event_file, log, sink
from ddpwatch.settings import Settings
from tests.support import servers
from tests.support.events import event, event_log, listen
from tests.support.harness import wait_for


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "_known", [])
    monkeypatch.setattr(sink, "FIRST_RETRY_S", 0.01)
    monkeypatch.setattr(log, "FLUSH_S", 60)
    return lambda *urls, **more: event_log(
        tmp_path, Settings(log_to=urls, log_format="json", **more)
    )


@pytest.fixture
def tcp():
    with contextlib.closing(servers.Lines()) as server:
        yield server


def logged(folder, name=None):
    lines = [x for path in sorted(folder.glob("events*")) for x in path.read_text().splitlines()]
    return [event for event in map(json.loads, lines) if name in (None, event["event"])]


_VALUES = st.recursive(
    st.none()
    | st.floats()
    | st.integers()
    | st.just(Path("x"))
    | st.text(st.characters(exclude_categories=()), max_size=3).map(lambda s: s * 2000),
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: items * 5)
        | st.dictionaries(st.integers(), inner, max_size=3)
    ),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.lists(_VALUES, max_size=6))
def test_any_fields_make_one_strict_json_line_that_fits(values):
    envelope = dict.fromkeys(("timestamp", "level", "event", "run_id", "node", "attempt"), "x" * 64)
    fields = {f"f{n}": value for n, value in enumerate(values)}
    record = log._bound(None, "", {**envelope, "message": "😀\n" * 9000, **fields})
    (line, _), _ = log._render(None, "", record)
    assert len(line.encode()) <= 4000
    assert "\n" not in line
    assert json.loads(line, parse_constant=pytest.fail).items() > envelope.items()


def test_the_file_rotates_and_keeps_the_latest_in_order(start, tmp_path, monkeypatch):
    monkeypatch.setattr(event_file, "ROTATE_BYTES", 1000)
    log = start()
    for number in range(100):
        log.emit(event("job_started", "", number=number))
    log.close()
    assert len(list(tmp_path.glob("events*.jsonl"))) == 5
    assert all(path.stat().st_size <= 1000 for path in tmp_path.iterdir())
    numbers = [event["number"] for event in logged(tmp_path)]
    assert numbers == list(range(numbers[0], 100))


def test_a_disk_that_fills_leaves_whole_lines(tmp_path):
    file = event_file.EventFile(tmp_path)
    file.send([b"1" * 60])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            file.send([b"2" * 60])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.send([b"3"])
    assert (tmp_path / "events.jsonl").read_bytes() == b"1" * 60 + b"\n3\n"


def test_events_wait_for_a_file_that_cant_be_written_yet(start, tmp_path):
    (tmp_path / "events.jsonl").mkdir()
    log = start()
    seen = listen(log)
    log.emit(event("job_started", ""))
    wait_for(lambda: len(seen) == 2)
    (tmp_path / "events.jsonl").rmdir()
    log.close()
    assert [event["event"] for event in logged(tmp_path)] == ["job_started", "write_failed"]


def test_a_listeners_fault_stays_its_own(start, tmp_path):
    log = start()
    log.listeners.append(lambda *_: 1 / 0)
    log.emit(event("job_started", ""))
    log.close()
    assert [event["event"] for event in logged(tmp_path)] == ["job_started", "watchdog_error"]


def test_a_held_event_is_shown_at_the_latest_on_closing_and_without_the_token(start, capfd):
    log = start(token="hunter2")
    log.shares_stderr = False
    log.emit(event("hang_detected", "got hunter2"), hold=True)
    log.emit(event("job_paused", ""))
    log.close()
    shown = map(json.loads, capfd.readouterr().err.splitlines())
    assert [(e["event"], e["message"]) for e in shown] == [
        ("job_paused", ""),
        ("hang_detected", "got ***"),
    ]


def test_a_full_queue_drops_the_oldest_and_says_how_many(monkeypatch):
    monkeypatch.setattr(sink, "MAX_QUEUED", 3)
    sent, dropped, gate = [], [], threading.Event()

    def send(lines):
        sent.extend(lines)
        gate.wait()

    queue = sink.Sink("slow", send, pytest.fail, lambda *said: dropped.append(said))
    queue.put(0)
    wait_for(lambda: sent)
    for number in range(1, 10):
        queue.put(number)
    gate.set()
    assert queue.flush(time.monotonic() + 60)
    queue.close()
    assert (sent, dropped) == ([0, 7, 8, 9], [("slow", 6)])


def test_a_collector_that_comes_late_and_restarts_misses_nothing(start, tcp, tmp_path):
    log = start(f"tcp://127.0.0.1:{tcp.port}")
    log.emit(event("job_started", ""))
    wait_for(lambda: logged(tmp_path, "collector_unreachable"))
    tcp.start()
    wait_for(lambda: len(tcp.lines) == 2)
    tcp.stop()
    log.emit(event("job_paused", ""))
    tcp.start()
    log.emit(event("job_resumed", ""))
    log.close()
    wait_for(lambda: tcp.events[-1]["event"] == "job_resumed")
    # One that was read in the moment of the restart may come twice.
    assert list(map(json.loads, dict.fromkeys(tcp.lines))) == logged(tmp_path)
    assert len(logged(tmp_path, "collector_unreachable")) == 1


@pytest.mark.parametrize("scheme", ["tcp", "syslog+tcp", "syslog+udp", "otlp+http"])
def test_an_unreachable_collector_is_one_warning_and_a_count(start, tcp, tmp_path, capfd, scheme):
    log = start(f"{scheme}://ann:hunter2@127.0.0.1:{tcp.port}/hunter3?x=hunter4")
    for _ in range(3):
        log.emit(event("job_started", ""))
    log.close()
    (warning,) = [event for event in logged(tmp_path) if event["level"] == "warning"]
    assert warning["sink"] == f"{scheme}://127.0.0.1:{tcp.port}"
    assert "Connection refused" in warning["message"]
    assert [event["count"] for event in logged(tmp_path, "events_dropped")] == [4]
    shown = capfd.readouterr().err
    assert list(map(json.loads, filter(None, shown.splitlines()))) == logged(tmp_path)
    assert "hunter" not in shown


def test_a_collector_that_never_reads_is_given_up_at_exit(start, tcp, monkeypatch):
    log = start(f"tcp://127.0.0.1:{tcp.start(reading=False).port}")
    seen = listen(log)
    for _ in range(20):
        log.emit(event("job_started", "x" * 2000))
    monkeypatch.setattr("ddpwatch.report.events.log.FLUSH_S", 0.2)
    log.close()
    warning, count = (event for event in seen if event.get("sink", "").startswith("tcp"))
    assert "timed out" in warning["message"]
    assert count["count"] > 10


def test_a_working_collector_hears_what_another_has_lost(start, tcp, tmp_path):
    with contextlib.closing(servers.Lines()) as down:
        log = start(f"tcp://127.0.0.1:{down.port}", f"tcp://127.0.0.1:{tcp.start().port}")
        log.emit(event("job_started", ""))
        log.close()
    wait_for(lambda: len(tcp.lines) == 3)
    assert tcp.events == logged(tmp_path)
    assert tcp.events[-1]["sink"] == f"tcp://127.0.0.1:{down.port}"


def test_syslog_is_rfc_5424_with_the_event_as_its_text(start, tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(60)
        log = start(f"syslog+udp://127.0.0.1:{server.getsockname()[1]}")
        log.emit(event("hang_detected", "two\nlines é"))
        log.close()
        message = server.recv(8000).decode("ascii")
    header = rf"<11>1 \d{{4}}-\d\d-\d\dT[\d:.]+Z [!-~]+ ddpwatch {os.getpid()} hang_detected - "
    assert [json.loads(re.fullmatch(f"{header}(.*)", message)[1])] == logged(tmp_path)


def test_otlp_retries_a_busy_collector_and_drops_what_it_refuses(start, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=blue")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=vision")
    with contextlib.closing(servers.Http(400, 503)) as server:
        log = start(f"otlp+http://ann:hunter2@{server.address}")
        log.emit(event("job_started", ""))
        wait_for(lambda: logged(tmp_path, "events_dropped"))
        log.emit(event("hang_detected", "é", culprits=(1, 2), gpu=None, stalled_s=1.5))
        log.close()
    assert "HTTP 400" in logged(tmp_path, "collector_unreachable")[0]["message"]
    assert logged(tmp_path, "events_dropped")[0]["count"] == 1
    names = [record.event_name for _, record in servers.otlp_records(server)]
    assert names[:3] == ["job_started", "collector_unreachable", "collector_unreachable"]
    post = server.posts[-1]
    assert (post.path, post.headers["x-tenant"]) == ("/v1/logs", "blue")
    assert post.headers["Authorization"] == "Basic YW5uOmh1bnRlcjI="
    source, record = servers.otlp_records(server)[-1]
    assert (source["service.name"], source["team"]) == ("ddpwatch", "vision")
    assert (record.body.string_value, record.severity_number) == ("é", 17)
    assert servers.attributes(record) == {
        "event": "hang_detected",
        "level": "error",
        "run_id": "run",
        "node": source["host.name"],
        "attempt": 0,
        "culprits": [1, 2],
        "stalled_s": 1.5,
    }


def test_otlp_without_the_extra_names_the_command(start, monkeypatch):
    monkeypatch.delitem(sys.modules, "ddpwatch.report.events.otlp", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    with pytest.raises(UsageError, match=re.escape("pip install 'ddpwatch[otlp]'")):
        start("otlp+http://127.0.0.1:1")
