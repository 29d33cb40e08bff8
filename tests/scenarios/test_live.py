"""`top` in a real terminal, `status`, `--metrics` and the closing summary, on real jobs."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import pytest

from tests.support.harness import DDPWATCH, free_port, wait_for
from tests.support.jobs import job, unharmed
from tests.support.nvml import THERMAL, StandIn
from tests.support.pods import Pod
from tests.support.scraping import get, scrape

# It makes progress until it is told how to go on. A later attempt succeeds.
BEATING = r"""
    import select, sys, time
    import ddpwatch

    print("up", flush=True)
    while not ddpwatch.attempt() and not select.select([sys.stdin], [], [], 0.05)[0]:
        ddpwatch.heartbeat()
    order = "" if ddpwatch.attempt() else input()
    if order == "hang":
        time.sleep(600)
    if order == "crash":
        raise ValueError("[/bold] \x1b]2;taken\x07 \udcff")
    print("finished")
"""
TOP = shlex.join([*DDPWATCH, "top"])
COLOUR = re.compile(r"\x1b\[(\d+;)*3[1-7]m")


class Terminal:
    """A shell in tmux, at 80 by 24."""

    def __init__(self, socket_path, folder):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", socket_path]
        size, variables = ("-x80", "-y24"), ("-eLC_ALL=C.UTF-8", "-eNO_COLOR=", "-ePS1=ready$ ")
        self("new", "-d", *size, "-c", folder, *variables, "bash --norc +o history")

    def __call__(self, *words):
        return subprocess.check_output([*self._tmux, *words], text=True)

    def enter(self, line):
        self("send-keys", line, "Enter")

    def shows(self, pattern):
        try:
            return wait_for(lambda: re.search(pattern, self("capture-pane", "-p"), re.M)).string
        except AssertionError:
            pytest.fail(f"no {pattern!r} in:\n{self('capture-pane', '-p')}")

    @property
    def coloured(self):
        return bool(COLOUR.search(self("capture-pane", "-p", "-e")))

    def assert_restored(self):
        assert self("display", "-p", "#{alternate_on} #{cursor_flag}") == "0 1\n"


@pytest.fixture
def terminal(tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("tmux is missing")
    with tempfile.TemporaryDirectory() as short:  # a socket's path has 107 bytes at most
        terminal = Terminal(f"{short}/tmux", tmp_path)
        yield terminal
        terminal("kill-server")


def beating(launch, *flags, **options):
    run = launch.run(BEATING, *flags, **options)
    run.await_output("up")
    run.await_event("job_started")
    return run


def status(launch, *flags, code=0):
    return json.loads(launch.ddpwatch("status", "--json", *flags).finish(code).stdout)


def test_top_and_metrics_follow_a_job_into_a_hang_and_out(launch, terminal):
    body = """
        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.3)

        go = torch.zeros(1)
        while not go.item():
            train(1)
            time.sleep(0.1)
            go += os.path.exists("hang")
            dist.all_reduce(go)
        if RANK == 1:
            await_file("resume")
        train(3)
        await_file("end")
    """
    port = free_port()
    flags = ("--hang-timeout=3", "--on-hang=report", f"--metrics=127.0.0.1:{port}")
    run = launch.torchrun(job(body), *flags)
    run.await_output("trained")
    terminal.enter(f"{TOP}; echo rc=$?")
    terminal.shows(r"RUNNING(.|\n)*^ +0 +\d+ +\d+ ms +\w+ +\d+ +\d\.\d s +-\n +1 ")
    assert terminal.coloured
    assert scrape(port)["rank_steps_total{rank=1}"] >= 5

    (run.folder / "hang").touch()
    shown = terminal.shows(r"HUNG +no progress(.|\n)*^ +1 +culprit .*\n +0 +waiting .* backward")
    assert re.search(r"at +train.py:\d+\n +evidence +ddpwatch-runs/.*/incident-\d", shown)
    assert re.search(r"^attempt 0 .* steps: running\n\n\d\d:\d\d:\d\d ", shown, re.M)
    assert get(port, "/healthz") == (200, "ok\n")
    assert scrape(port)["stall_seconds{}"] >= 3
    assert status(launch)["verdict"]["culprits"] == [1]

    (run.folder / "resume").touch()
    run.await_event("stall_cleared")
    (run.folder / "end").touch()
    run.finish(0)
    terminal.shows(r"FINISHED +exit code 0(.|\n)*rc=0")
    terminal.assert_restored()
    assert run.events("job_summary")[0]["lost_s"] >= 3
    assert not run.events("watchdog_error")


def test_top_minds_its_terminal(launch, terminal):
    machine = StandIn(launch.folder)
    machine.set(1, temperature=94, throttle=THERMAL)
    beating(launch, env=machine.env)
    terminal.enter(f"NO_COLOR=1 {TOP}")
    terminal.shows(r"^GPU +1: 94 °C hot, throttling +0: 33 °C")
    assert not terminal.coloured
    terminal("send-keys", "C-z")
    terminal.shows("Stopped")
    terminal.assert_restored()
    terminal.enter("fg; echo rc=$?")
    terminal.shows("RUNNING")
    terminal("resize-window", "-x40", "-y12")
    terminal.shows(r"\A RUNNING.*\nrun .*…$")
    terminal("send-keys", "q")
    terminal.shows("rc=0")
    terminal.assert_restored()

    terminal("resize-window", "-x80", "-y24")
    terminal.enter(f"PYTHONIOENCODING=ascii {TOP}; echo rc=$?")
    terminal.shows(r"94 \?C hot")
    terminal("send-keys", "C-c")
    terminal.shows("rc=130")
    terminal.assert_restored()


def test_a_jobs_text_stays_text_in_the_summary_and_on_the_terminal(launch, terminal):
    script = launch.script(BEATING, os.fsdecode(b"[red]\x1b[2J\xff.py"))
    flags = ("--log-format=console", "--max-restarts=1")
    run = launch.ddpwatch(*flags, "run", "--", sys.executable, script)
    run.type("crash\n")
    run.finish(0)
    summary = run.stderr.partition("ddpwatch: summary: ")[2]
    assert re.match(
        r"2 attempts; .* lost; .*\n  1 × crash \(\w+\), rank 0 at \[red\]\\x1b", summary
    )
    assert "\x1b" not in summary
    assert [event["event"] for event in run.events()[-2:]] == ["job_summary", "job_finished"]
    terminal.enter(f"{TOP} --dir ddpwatch-runs/*; echo rc=$?")
    shown = terminal.shows("rc=0")
    assert r"[/bold] \x1b]2;taken" in shown
    assert r"rank 0 at [red]\x1b[2J" in shown
    assert "taken" not in terminal("display", "-p", "#{pane_title}")


def test_two_jobs_in_one_dir_and_one_that_is_suspended_then_killed(launch):
    first = beating(launch)
    mine = first.events()[0]["run_id"]
    second = beating(launch)
    wait_for(lambda: len(second.events("job_started")) == 2)
    refusal = launch.ddpwatch("top").finish(2).stderr
    assert re.search(rf"2 live runs: .*{mine} \(\w+ on .*--dir ddpwatch-runs/", refusal)
    own = f"--dir=ddpwatch-runs/{mine}"
    imports = launch.command(sys.executable, "-Ximporttime", "-m", "ddpwatch", "top", own).finish(0)
    assert mine in imports.stdout  # which is no terminal, so it prints once
    assert "\x1b" not in imports.stdout
    assert not re.search(r"\| +torch$", imports.stderr, re.M)

    first.process.send_signal(signal.SIGSTOP)
    assert status(launch, own, code=1)["stale"]
    first.process.kill()
    first.process.wait()
    assert "KILLED" in launch.ddpwatch("status", own).finish(0).stdout
    assert status(launch)["pid"] == second.process.pid
    second.type("\n")
    unharmed(second, ranks=1, pause_s=0)
    assert not second.events("job_summary")


@pytest.mark.parametrize("fault", ["full", "blocked"])
def test_a_hang_is_ended_though_the_status_cannot_be_written(launch, fault):
    run = beating(launch, "--hang-timeout=2")
    [folder] = (run.folder / "ddpwatch-runs").iterdir()
    draft = folder / ".status.json"

    def break_the_draft():
        with contextlib.suppress(FileExistsError):  # a write is under way
            draft.symlink_to("/dev/full") if fault == "full" else os.mkfifo(draft)
            return True

    wait_for(break_the_draft)
    run.type("hang\n")
    run.finish(124)
    assert len(run.events("write_failed")) == (fault == "full")
    assert run.events("job_summary")[0]["incidents"] == 1


@pytest.mark.parametrize("address", ["127.0.0.1:{busy}", "127.0.0.1:99999", "9400", "a..b:9400"])
def test_a_bad_metrics_address_starts_no_rank(launch, address):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = "--metrics=" + address.format(busy=taken.getsockname()[1])
        run = launch.run("print('started')", flag).finish(2)
    assert run.stdout == ""
    assert re.fullmatch(r"ddpwatch: --metrics: .*\n", run.stderr)
    assert not list(run.folder.glob("ddpwatch-runs/*"))


def test_a_sidecar_with_no_trainer_is_healthy_and_waiting(launch):
    pod, port = Pod(launch), free_port()
    sidecar = pod.sidecar(f"--metrics=127.0.0.1:{port}")
    assert get(port, "/healthz") == (200, "ok\n")
    wait_for(lambda: scrape(port)["state{state=waiting}"])
    assert "WAITING" in launch.ddpwatch("status", f"--dir={pod.folder}").finish(0).stdout
    sidecar.process.terminate()
    sidecar.finish(128 + signal.SIGTERM)
    assert "FINISHED" in launch.ddpwatch("status", f"--dir={pod.folder}").finish(2).stdout
