"""A real SLURM, with one controller and two nodes on this machine; and a machine without one."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from tests.support.harness import wait_for
from tests.support.launchers import ENVIRONMENT, Typed
from tests.support.sandbox import Sandbox, require

NODES = {"ash": "127.0.0.11", "elm": "127.0.0.12", "oak": "127.0.0.13"}
# KillOnBadExit and WaitTime are set as some sites set them, which the script must withstand.
CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillOnBadExit=1
WaitTime=1
NodeName=ash NodeAddr=127.0.0.11 Port=7001 CPUs=4
NodeName=elm NodeAddr=127.0.0.12 Port=7002 CPUs=4
NodeName=oak NodeAddr=127.0.0.13 Port=7003 CPUs=4
PartitionName=three Nodes=ash,elm,oak State=UP
PartitionName=both Nodes=ash,elm Default=YES State=UP
PartitionName=lone Nodes=ash State=UP
"""


def name_and_address(box):
    """Open MPI wants an interface other than loopback. Both ends of this one are in the sandbox."""
    box.run("hostname", "localhost")
    box.run("ip", "link", "add", "near", "up", "type", "veth", "peer", "name", "far")
    box.run("ip", "link", "set", "far", "up")
    box.run("ip", "addr", "add", "192.0.2.1/24", "dev", "near")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    require("munged", "slurmctld", "slurmd", "sbatch")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o400)
    env = {
        "SLURM_CONF": folder / "slurm.conf",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
    }
    with contextlib.closing(Sandbox(folder, env)) as box:
        box.name_hosts(NODES)
        name_and_address(box)
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        box.serve(
            "munge", "munged", "-Ff", *(f"--{f}={folder}/munge.{x}" for f, x in files.items())
        )
        wait_for((folder / "munge.sock").exists)
        box.serve("controller", "slurmctld", "-D")
        for node in NODES:
            # Only ash shares its /dev/shm with the commands that a test types.
            apart = "mount -t tmpfs none /dev/shm && " * (node != "ash")
            start = f"{apart}hostname {node} && exec slurmd -D -N {node}"
            box.serve(node, "unshare", "--uts", "--mount", "sh", "-c", start)
        idle = ["sinfo", "--noheader", "--partition=three", "--format=%D %T"]
        wait_for(lambda: box.run(*idle, check=False).strip() == "3 idle")
        yield box


@pytest.fixture
def machine(tmp_path):
    """Its `python` has DeepSpeed and Ray, if they are installed."""
    path = f"{ENVIRONMENT}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    with contextlib.closing(Sandbox(tmp_path, {"PATH": path})) as box:
        name_and_address(box)
        yield box


@pytest.fixture
def typed(launch):
    def start(box, line, script, env=None):
        launch.runs.append(Typed(box, launch.folder, line, script, env))
        return launch.runs[-1]

    return start
