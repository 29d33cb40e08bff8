"""Killing, restarting, and knowing when not to."""

import re
import signal
import sys

import pytest

from tests.support.harness import ROOT, free_port, wait_for
from tests.support.jobs import ended

EXAMPLE = ROOT / "examples" / "deadlock_and_resume.py"
HANG = "import time\nprint('up', flush=True)\ntime.sleep(999)\n"


def test_a_resumed_job_ends_with_the_weights_of_an_undisturbed_one(launch):
    def train(name, faults, *flags):
        words = [
            *flags,
            "--nproc-per-node=2",
            EXAMPLE,
            "--faults",
            *faults,
        ]
        run = launch.ddpwatch(f"--dir={name}", "torchrun", *words).finish(0)
        actions = [
            i["action"]
            for i, p in zip(run.incidents(), run.incident_paths(), strict=True)
            if name in p.parts
        ]
        return re.findall(r"weights (\S+)", run.stdout), actions

    weights, _ = train("calm", [])
    assert len(weights) == 1
    # Each attempt takes ten steps and fails on the same line, yet the job gets further.
    static = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=3"]
    assert train("static", [10, 20, 30], *static) == (weights, ["restart"] * 3)
    assert train("c10d", [10], "--standalone", "--max-restarts=1") == (weights, ["restart"])


@pytest.mark.parametrize("flags", [[], ["--standalone"]])
def test_each_attempt_has_a_fresh_store_and_hangs_and_crashes_share_one_budget(launch, flags):
    script = """
        import os, sys, time, ddpwatch
        from torch.distributed import TCPStore
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        print(ddpwatch.attempt(), os.environ["TORCHELASTIC_RESTART_COUNT"], store.add("seen", 1))
        time.sleep(999) if ddpwatch.attempt() else sys.exit(5)
    """
    run = launch.torchrun(script, *flags, "--max-restarts=1", "--hang-timeout=2", ranks=1)
    ended(run, 124)
    assert run.stdout == "0 0 1\n1 1 1\n"
    found = [(i["attempt"], i["verdict"]["tier"], i["action"]) for i in run.incidents()]
    assert found == [(0, "crash", "restart"), (1, "silent", "kill")]


def test_three_identical_failures_end_the_run(launch):
    run = launch.run("for step in range(9):\n    assert step < 5\n", "--max-restarts=9")
    ended(run, 1)
    assert [incident["action"] for incident in run.incidents()] == ["restart", "restart", "kill"]
    first, second = (event["delay_s"] for event in run.events("job_restarting"))
    assert 0 < first < second


def test_on_hang_kill_spends_no_restart(launch):
    run = launch.run(HANG, "--on-hang=kill", "--max-restarts=3", "--hang-timeout=1")
    ended(run, 124)
    assert [incident["action"] for incident in run.incidents()] == ["kill"]


def test_a_daemon_that_ignores_sigterm_and_has_no_environment_is_swept(launch):
    script = """
        import os, signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        token = "TEST_MARK=" + os.environ["TEST_MARK"]
        subprocess.run(["env", "-i", token, "setsid", "-f", "sleep", "999"])
        time.sleep(999)
    """
    assert ended(launch.run(script, "--hang-timeout=1"), 124)["culprits"] == [0]


def test_a_process_that_the_shell_left_us_is_not_the_jobs(launch):
    script = launch.script(HANG)
    line = 'sleep 999 & exec "$0" -m ddpwatch --hang-timeout=1 run -- "$0" "$1"'
    run = launch.command("sh", "-c", line, sys.executable, script).finish(124)
    assert [process.name() for process in run.processes()] == ["sleep"]


def test_a_checkpoint_that_is_being_written_is_let_finish(launch):
    script = """
        import os, subprocess, sys
        writer = '''
        import os, time
        with open("part", "wb", buffering=0) as file:
            for block in range(16):
                file.write(bytes(1 << 20))
                print(flush=True) if block == 1 else time.sleep(0.25)
        os.rename("part", "checkpoint")
        '''
        subprocess.Popen([sys.executable, "-c", writer], stdout=subprocess.PIPE).stdout.readline()
        os._exit(1)
    """
    run = launch.run(script)
    ended(run, 1)
    assert (run.folder / "checkpoint").stat().st_size == 16 << 20


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_each_rank_once_and_nothing_restarts(launch, number):
    script = f"""
        import os, signal, time
        def save(*_):
            time.sleep(3)  # longer than a hung job's grace
            os.write(1, b"saved\\n")
            os._exit(1)
        signal.signal({int(number)}, save)
        os.write(1, b"up\\n")
        time.sleep(999)
    """
    run = launch.torchrun(script, "--max-restarts=3")
    run.await_output("up\nup\n")
    run.process.send_signal(number)
    run.finish(128 + number)
    assert run.stdout == "up\nup\nsaved\nsaved\n"
    assert not run.incidents() and not run.processes()


def test_a_second_ctrl_c_ends_a_rank_that_ignores_it(launch):
    run = launch.run("import signal\nsignal.signal(2, signal.SIG_IGN)\n" + HANG)
    run.await_output("up")
    run.process.send_signal(signal.SIGINT)
    run.await_event("job_stopping")
    run.process.send_signal(signal.SIGINT)
    assert not run.finish(130, limit=25).processes()


def test_ctrl_c_during_a_rendezvous_that_never_completes(launch):
    port = free_port()
    run = launch.ddpwatch("torchrun", "--nnodes=2", f"--master-port={port}", launch.script(HANG))
    wait_for(
        lambda: run.processes(lambda p: any(c.laddr.port == port for c in p.net_connections()))
    )
    run.process.send_signal(signal.SIGINT)
    assert not run.finish(130).processes()


def test_no_rank_outlives_a_watchdog_that_is_killed(launch):
    run = launch.run(
        "import os\nos.fork()\nos.setsid() if os.getsid(0) != os.getpid() else 0\n" + HANG
    )
    run.await_output("up(.|\n)*up")
    run.process.kill()
    assert wait_for(lambda: not run.processes())
