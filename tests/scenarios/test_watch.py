"""`ddpwatch.watch()` reports from a process of its own, and changes nothing else."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.harness import free_port, wait_for
from tests.support.idle import stays_idle

WOULD_END_IT = {"DDPWATCH_ON_HANG": "kill", "DDPWATCH_HANG_TIMEOUT": 1, "DDPWATCH_MAX_STALL": 1}
TRAINS = """
    import os, sys, ddpwatch
    BEFORE and ddpwatch.watch()
    import torch
    layer = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def hook(gradient):
        if step == 5:
            sys.stdin.readline()  # here

    layer.weight.register_hook(hook)
    for step in range(10):
        if step == 2:
            ddpwatch.watch()
        layer(torch.ones(2)).sum().backward()
        optimizer.step()
"""
WAITS = """
    import os, sys, ddpwatch
    ddpwatch.watch()
    ddpwatch.watch()
    try:
        os.wait()
    except ChildProcessError:
        print("probe in", os.environ["PYTHONPATH"].split(":")[0], flush=True)
    sys.exit(int(input()))
"""


def python(launch, script, *flags, **options):
    return launch.command(sys.executable, *flags, launch.script(script), **options)


def finished(run, code):
    run.finish(code)
    wait_for(lambda: not run.processes())
    assert not run.events("watchdog_error") + run.events("probe_error")
    return run


def line_of(event):
    return Path(event["file"]).read_text().splitlines()[event["line"] - 1]


@pytest.mark.parametrize("before", [True, False], ids=["first", "in training"])
def test_a_stall_in_backward_is_reported_once_and_not_ended(launch, before):
    run = python(launch, TRAINS.replace("BEFORE", str(before)), env=WOULD_END_IT)
    wait_for(lambda: any(e["phase"] == "backward" for e in run.events("stall_detected")))
    wait_for(lambda: "readline()  # here  (backward)" in run.stderr)
    run.type("\n")
    (stall,) = finished(run, 0).events("stall_detected")
    assert (stall["cause"], stall["action"]) == ("stuck_in_backward", "report")
    assert line_of(stall).endswith("# here")
    assert not run.events("hang_detected")
    (last,) = run.events("job_finished")
    assert (last["exit_code"], last["watched_ranks"]) == (0, 1)


@pytest.mark.parametrize("number", [0, signal.SIGINT, signal.SIGKILL])
def test_the_process_ends_as_it_would_and_nothing_is_left(launch, number):
    run = python(launch, WAITS, start_new_session=True)
    folder = Path(run.await_output(r"probe in (\S+)\n")[1])
    assert folder.is_dir()
    assert not psutil.Process(run.process.pid).children()
    run.await_event("job_started")
    os.killpg(run.process.pid, number) if number else run.type("42\n")
    finished(run, -number or 42)
    assert not folder.exists()
    assert len(run.events("job_started")) == 1
    assert number or run.events("job_finished")[0]["exit_code"] == 42
    assert ("KeyboardInterrupt" in run.stderr) == (number == signal.SIGINT)


def test_a_reader_of_its_output_does_not_wait_for_the_watcher(launch):
    """The hook keeps the watcher alive until the test lets it go."""
    script = """
        import ddpwatch, glob, time
        ddpwatch.watch()
        while not glob.glob("hooked"):
            time.sleep(0.2)
    """
    os.mkfifo(launch.folder / "release")
    reader = (
        f"import subprocess; subprocess.run({[sys.executable, 'train.py']}, stdout=-1, stderr=-1)"
    )
    launch.script(script)
    hook = "sh -c 'touch hooked; cat release' sh"
    run = launch.command(sys.executable, "-c", reader, env={"DDPWATCH_ON_INCIDENT": hook}).finish(0)
    assert run.processes()
    subprocess.run(["sh", "-c", ": > release"], cwd=launch.folder, check=True, timeout=60)
    finished(run, 0)


def test_under_the_watchdog_it_does_nothing_more(launch):
    run = finished(launch.run("import ddpwatch; ddpwatch.watch()"), 0)
    assert len(run.events("job_started")) == 1


@pytest.mark.parametrize(
    ("first", "variables", "cause"),
    [
        ("", {"DDPWATCH_DIR": "/dev/null/runs"}, "can't write to '/dev/null/runs'"),
        ("", {"DDPWATCH_ON_HANG": "shout"}, "DDPWATCH_ON_HANG"),
        ("sys.platform = 'darwin'", {}, "Linux only"),
        ("sys.executable = '/bin/false'", {}, "did not start"),
    ],
    ids=["no folder", "a bad setting", "not Linux", "no Python"],
)
def test_where_it_cannot_work_it_warns(launch, first, variables, cause):
    script = f"import ddpwatch, os, sys\n{first}\nwas = dict(os.environ)\nddpwatch.watch()\n"
    script += "assert was == os.environ and '_ddpwatch_probe' not in sys.modules"
    run = finished(python(launch, script, "-W", "error", env=variables), 0)
    assert "NOT watching" in run.stderr
    assert cause in run.stderr


def test_a_prompt_is_idle_and_reports_reach_a_stderr_of_its_own(launch):
    script = """
        import ddpwatch, io, sys, threading
        class Console(io.TextIOBase):
            def write(self, words):
                return print(words, end="", flush=True) or len(words)
        sys.stderr = Console()
        ddpwatch.watch()
        def hang():
            threading.Event().wait()  # here
    """
    run = python(launch, script, "-i", env=WOULD_END_IT)
    stays_idle(run.folder, 1, "its user")
    run.type("hang()\n")
    run.await_output(r"ddpwatch: no progress(.|\n)*wait\(\)  # here")
    run.process.send_signal(signal.SIGINT)
    run.await_event("stall_cleared")
    run.type("pass\n")  # or Python would pass the interrupt on as it exits
    run.process.stdin.close()
    assert finished(run, 0).events("job_finished")[0]["exit_code"] == 0
    assert "ddpwatch" not in run.stderr


def test_a_deadlock_of_its_children_is_reported_and_it_is_watched_after_them(launch):
    script = """
        import ddpwatch, os, sys, threading, torch, torch.distributed as dist

        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.barrier() if rank else dist.all_reduce(torch.ones(1))

        ddpwatch.watch()
        ranks = torch.multiprocessing.start_processes(work, (), 2, False, start_method="fork")
        input()
        for rank in ranks.processes:
            print("alive" * rank.is_alive())
        for rank in ranks.processes:
            rank.kill()
            rank.join()
        threading.Event().wait()  # here
    """
    run = python(launch, script, env={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()})
    hang = run.await_event("hang_detected")
    assert (hang["cause"], hang["action"]) == ("collective_mismatch", "report")
    run.type("\n")
    assert line_of(run.await_event("stall_detected")).endswith("# here")
    run.process.terminate()
    assert finished(run, -signal.SIGTERM).stdout.split() == ["alive"] * 2
