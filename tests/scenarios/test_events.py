"""Events, and faults in what the watchdog itself depends on."""

import contextlib
import json
import shlex
import shutil
import ssl
import sys
from datetime import datetime, timedelta

import certifi
import pytest

from tests.support import servers
from tests.support.harness import DDPWATCH, wait_for
from tests.support.jobs import blame, ended, job, unharmed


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
        "job_summary",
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
    unharmed(run, ranks=1, pause_s=0)


def test_a_deadlock_reaches_every_collector_and_hook_and_no_secret_does(launch):
    with (
        contextlib.closing(servers.Lines()) as tcp,
        contextlib.closing(servers.Http()) as otlp,
        contextlib.closing(servers.Http()) as slack,
    ):
        run = launch.torchrun(
            job("dist.barrier() if RANK == 1 else train(1)"),
            f"--log-to=tcp://127.0.0.1:{tcp.start().port}",
            *("--log-to", f"otlp+http://ann:hunter1@{otlp.address}"),
            *("--notify", f"http://{slack.address}/services/T0/B0/hunter2?x=hunter3"),
            *("--on-incident", """sh -c 'cat "$2/incident.json" >>copy' sh hunter4"""),
            ranks=3,
            env={"DDPWATCH_TOKEN": "hunter5"},
        )
        assert blame(ended(run, 124)) == ("deadlock", "collective_mismatch", [1])
        events = run.events()
        assert wait_for(lambda: len(tcp.lines) >= len(events) and tcp.events) == events
    records = [record for _, record in servers.otlp_records(otlp)]
    assert [(r.event_name, r.body.string_value) for r in records] == [
        (event["event"], event["message"]) for event in events
    ]
    for record, event in zip(records, events, strict=True):
        moment = datetime.fromisoformat(event["timestamp"].replace("Z", "+00:00"))
        assert abs(record.time_unix_nano / 1e9 - moment.timestamp()) < 1e-5
    (post,) = slack.posts
    assert post.path == "/services/T0/B0/hunter2?x=hunter3"
    assert "rank 1 called barrier" in post.json["text"]
    assert json.loads((run.folder / "copy").read_text())["verdict"] == run.verdict
    saved = [path.read_text() for path in run.folder.glob("ddpwatch-runs/**/*.*")]
    assert "hunter" not in "".join([run.stderr, post.body.decode(), *saved])


def test_a_command_outlives_the_attempt_and_is_no_rank(launch):
    # Its daemon has an empty environment, so only its place in the tree sets it apart.
    hook = """
        import os, subprocess, sys, time
        wait = "until [ -e go ]; do sleep 0.05; done; echo daemon >>survived"
        subprocess.run(f"env -i setsid sh -c '{wait}' &", shell=True)
        open("started", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.05)
        print("command", file=open("survived", "a"))
    """
    script = """
        import os, time, ddpwatch
        while ddpwatch.attempt() and not os.path.exists("started"):
            time.sleep(0.05)
        if ddpwatch.attempt() < 2:
            raise ValueError("<!channel> " + os.environ["DDPWATCH_TOKEN"])
        open("go", "w").close()
    """
    command = shlex.join([sys.executable, str(launch.script(hook, "hook.py"))])
    run = launch.run(
        script, "--max-restarts=2", "--on-incident", command, env={"DDPWATCH_TOKEN": "hunter2"}
    )
    run.finish(0)
    assert sorted((run.folder / "survived").read_text().split()) == 2 * ["command"] + 2 * ["daemon"]
    assert [(len(i["ranks"]), i["ranks"][0]["children"]) for i in run.incidents()] == 2 * [(1, [])]
    assert run.verdict["exception"]["message"] == "<!channel> ***"
    assert not run.events("hook_failed") + run.events("processes_left")
    assert not run.processes()


def test_a_command_ends_when_ddpwatch_is_killed(launch):
    run = launch.run("raise SystemExit(3)", "--on-incident=sh -c 'touch started; sleep 600'")
    wait_for((run.folder / "started").exists)
    run.process.kill()
    wait_for(lambda: not run.processes(), limit=25)  # sooner than its own time limit


def test_a_blocked_stderr_and_silent_collectors_hold_up_no_verdict(launch):
    script = launch.script("""
        import os
        while True:
            os.write(2, b"#" * 1000)
    """)
    # Nobody reads the pipe that becomes stderr, though ddpwatch inherits its other end.
    blocked = """
        import os, sys
        reader, writer = os.pipe()
        os.set_inheritable(reader, True)
        os.dup2(writer, 2)
        os.execv(sys.argv[1], sys.argv[1:])
    """
    with contextlib.closing(servers.Http(None)) as otlp, contextlib.closing(servers.Lines()) as tcp:
        run = launch.command(
            *(sys.executable, launch.script(blocked, "blocked.py"), *DDPWATCH, "--hang-timeout=2"),
            *("--log-to", f"otlp+http://{otlp.address} tcp://127.0.0.1:{tcp.port}"),
            *("run", "--", sys.executable, script),
        )
        assert ended(run, 124)["culprits"] == [0]
    down = {f"tcp://127.0.0.1:{tcp.port}"}
    assert {event["sink"] for event in run.events("events_dropped")} >= {"stderr", *down}
    assert down <= {event["sink"] for event in run.events("collector_unreachable")}


def test_a_bad_url_starts_no_rank(launch):
    run = launch.run("print('started')", "--log-to=syslog://ann:hunter2@127.0.0.1").finish(2)
    assert (run.stdout, run.stderr.count("\n")) == ("", 1)
    assert "syslog+tcp://" in run.stderr
    assert "hunter2" not in run.stderr


def test_json_stays_whole_in_a_pipe_that_progress_bars_flood(launch):
    bars = "yes '50%|###' | tr '\\n' '\\r' >&2 & sleep 0.3; exit $((DDPWATCH_ATTEMPT + 1))"
    command = shlex.join([*DDPWATCH, "run", "--max-restarts=1", "--", "sh", "-c", bars])
    run = launch.command("sh", "-c", f"{command} 2>&1 | grep -a run_id").finish(0)
    assert len(run.events("rank_crashed")) == 2
    shown = map(json.loads, run.stdout.split("\n")[:-1])
    assert sorted(map(str, shown)) == sorted(map(str, run.events()))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is missing")
@pytest.mark.parametrize("trusted", [True, False])
def test_https_certificates_are_checked(launch, trusted):
    key, certificate = launch.folder / "key.pem", launch.folder / "certificate.pem"
    launch.command(
        *("openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
    ).finish(0)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    trust = dict.fromkeys(("SSL_CERT_FILE", "OTEL_EXPORTER_OTLP_CERTIFICATE"), certificate)
    trust["REQUESTS_CA_BUNDLE"] = certifi.where()
    with contextlib.closing(servers.Http(tls=tls)) as server:
        flags = f"--notify=https://{server.address}/chat", f"--log-to=otlp+https://{server.address}"
        run = launch.run("raise SystemExit(3)", *flags, env=trust if trusted else {}).finish(1)
    assert {post.path for post in server.posts} == ({"/chat", "/v1/logs"} if trusted else set())
    failures = run.events("hook_failed") + run.events("collector_unreachable")
    assert ["certificate" in event["message"] for event in failures] == [True] * (not trusted) * 2
