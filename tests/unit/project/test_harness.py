import os
import subprocess
import sys
from pathlib import Path

from ddpwatch.cluster.node_config import PORT_OFFSET
from tests.support.harness import ROOT, files_under, free_port


def test_no_other_test_and_no_connection_can_take_a_port_that_was_handed_out():
    ours = [free_port() for _ in range(5)]
    program = (
        "from tests.support.harness import free_port; print(*(free_port() for _ in range(150)))"
    )
    theirs = map(int, subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split())
    taken = [port + offset for port in (*ours, *theirs) for offset in (0, PORT_OFFSET)]
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    assert len(set(taken)) == 310
    assert not any(low <= port <= high for port in taken)


FORKS_BESIDE_A_LOCK = """
import hashlib, os, signal, sys, threading
from tests.support.quiet_fork import quiet_fork

digest, data = hashlib.sha256(), bytes(1 << 28)
threading.Thread(target=digest.update, args=[data]).start()  # it holds a lock, but not the GIL
if not (pid := quiet_fork()):
    signal.alarm(20)
    digest.digest()
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_a_fork_inherits_no_lock_that_a_running_thread_holds():
    assert subprocess.run([sys.executable, "-c", FORKS_BESIDE_A_LOCK], cwd=ROOT).returncode == 0


def test_a_folder_may_vanish_while_a_jobs_files_are_sought(tmp_path, monkeypatch):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/events.jsonl").touch()
    scandir = os.scandir

    def remove_first(path):
        if os.path.basename(path) == "checkpoints":
            os.rmdir(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", remove_first)
    assert files_under(tmp_path, "events*.jsonl") == [tmp_path / "run/events.jsonl"]
    assert not (tmp_path / "run/checkpoints").exists()
