"""Commands whose ranks are started elsewhere, beside those that only look so."""

import sys
from types import SimpleNamespace

import pytest

from ddpwatch.observe.heartbeats import Heartbeat, ProcessId
from ddpwatch.observe.processes import reach
from ddpwatch.observe.processes.rank_assignment import Process
from ddpwatch.probe import identity


def find(chain, *beats, strangers=False):
    """Each program of the chain has started the next. The first `beats` are of its first."""
    names = dict(enumerate(chain.split(), 1))
    ranks = [Process(ProcessId(n, n), (), Heartbeat(0, **b)) for n, b in enumerate(beats, 1)]
    tree = reach.CommandTree(1, {pid: pid - 1 for pid in names}, names)
    return reach.find(ranks, ranks, tree, strangers=strangers)


@pytest.mark.parametrize(
    ("chain", "form"),
    [
        ("bash srun", "srun ddpwatch run"),
        ("sbatch", "srun ddpwatch run"),
        ("mpirun ssh", "mpirun ddpwatch run"),
        ("mpiexec srun", "mpirun ddpwatch run"),
        ("deepspeed pdsh ssh", "--no_ssh"),
        ("ssh", "inside it"),
        ("bash docker", "inside it"),
    ],
)
def test_the_form_that_works_is_named(chain, form):
    assert form in find(chain).remedy


def test_commands_that_start_no_rank_elsewhere():
    assert find("mpirun python") is None
    assert find("bash rsync ssh") is None
    assert find("python docker", {}) is None


def test_a_ranks_side_job_is_no_launcher():
    assert find("python srun", {"rank": 0, "world": 8}) is None
    assert find("python srun", {"steps": 3}) is None


def test_a_whole_world_is_served_unless_a_daemon_started_it():
    world = [{"rank": rank, "world": 2, "joined_ray": not rank} for rank in range(2)]
    assert find("python python srun", *world) is None
    assert "daemon" in find("tmux", {"rank": 0, "world": 1}, strangers=True).reason


def test_ranks_may_yet_appear_on_a_ray_node_that_the_command_started():
    assert find("python", {"joined_ray": True, "steps": 1}).doubt_s == 0
    assert find("python raylet", {"joined_ray": True}).doubt_s > 0
    assert find("python raylet", {}) is None


@pytest.mark.parametrize(
    ("mode", "head", "joined"), [(0, False, True), (0, True, False), (1, False, False)]
)
def test_only_the_driver_on_anothers_cluster_has_joined_ray(monkeypatch, mode, head, joined):
    worker = SimpleNamespace(mode=mode, node=SimpleNamespace(head=head))
    monkeypatch.setitem(sys.modules, "ray._private.worker", SimpleNamespace(global_worker=worker))
    assert identity.RankIdentity(0, False, False).describe()["joined_ray"] is joined
