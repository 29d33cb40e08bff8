"""Which process is which rank."""

from ddpwatch.observe.heartbeats import Heartbeat, ProcessId
from ddpwatch.observe.processes import rank_assignment
from ddpwatch.observe.processes.rank_assignment import Process


def process(pid, *ancestors, **beat):
    return Process(ProcessId(pid, pid), ancestors, Heartbeat(0, **beat))


def pids(*processes):
    return {rank: found.pid for rank, found in rank_assignment.claims(processes)[0].items()}


def test_a_worker_that_inherits_rank_is_not_the_rank():
    trainer, loader = process(10, env_rank=3, torch=True), process(11, 10, env_rank=3, torch=True)
    assert rank_assignment.under(trainer, [trainer, loader]) is trainer
    assert pids(trainer, loader, process(12, env_rank=4)) == {3: 10, 4: 12}


def test_a_spawning_parent_is_no_rank_even_with_rank_in_its_environment():
    parent = process(1, env_rank=0, torch=True)
    children = (
        process(2, 1, env_rank=0, spawn_index=0, rank=8),
        process(3, 1, env_rank=0, spawn_index=1),
    )
    assert pids(parent, *children) == {8: 2, 9: 3}


def test_lightnings_parent_is_rank_0():
    assert pids(process(1, env_local_rank=0, rank=0), process(2, 1, env_local_rank=1)) == {
        0: 1,
        1: 2,
    }


def test_a_lone_process_is_rank_0_whatever_its_environment():
    assert pids(process(1), process(2, 1, torch=True, env_rank=5)) == {0: 2}


def test_mpiruns_tasks_are_numbered_before_they_meet():
    assert pids(process(1, task=1), process(2, task=0, rank=0), process(3, task=2)) == {
        0: 2,
        1: 1,
        2: 3,
    }
    assert pids(process(1, task=5)) == {5: 1}


def test_the_task_of_a_whole_node_makes_no_helper_a_rank():
    ranks = (process(2 + n, task=1, env_rank=8 + n, env_local_rank=n, rank=8 + n) for n in range(2))
    assert pids(process(1, task=1), *ranks) == {8: 2, 9: 3}


def test_every_process_that_trains_is_watched():
    assert pids(process(1), process(2, 1, steps=5), process(3, 1, steps=5)) == {0: 2, 1: 3}


def test_two_jobs_under_one_command_clash():
    assert rank_assignment.claims([process(1, rank=0), process(2, rank=0)])[1]


def test_a_launcher_is_no_rank_though_rank_is_set_for_its_whole_container():
    launcher = process(1, env_rank=1, torch=True)
    ranks = (process(2 + n, 1, env_rank=8 + n, env_local_rank=n, rank=8 + n) for n in range(2))
    assert pids(launcher, *ranks) == {8: 2, 9: 3}


def test_what_a_rank_starts_for_a_side_job_is_no_rank():
    trainer = process(1, rank=0, world=2, env_rank=0)
    helpers = process(2, 1, env_rank=0, steps=5), process(3, 1, env_rank=0, rank=0, world=1)
    peers = process(4, 1, env_rank=1), process(5, 1, env_rank=0, rank=1, world=2)
    everyone = [trainer, *helpers, *peers]
    assert rank_assignment.without_helpers(everyone, everyone) == [trainer, *peers]


def test_a_stranger_that_trains_takes_no_number_of_another_nodes():
    assert pids(process(1, rank=0, world=4), process(2, steps=5)) == {0: 1, 4: 2}


def test_a_rank_takes_its_number_back_from_a_child_that_trained_and_failed():
    parent, child = process(1, rank=0, world=2), process(2, 1, steps=5)
    child.died_at = 1.0
    assert rank_assignment.carry_over({0: child}, {0: parent}) == {0: parent}


def test_two_that_claim_one_rank_at_one_store_are_both_ranks():
    launched = [process(1 + n, rank=0, env_rank=1 - n, joining="29500") for n in range(2)]
    assert pids(*launched) == {1: 1, 0: 2}
    unlabelled = [process(1 + n, rank=min(n, 1), joining="29500") for n in range(3)]
    assert pids(*unlabelled) == {0: 1, 1: 2, 2: 3}
    assert not rank_assignment.claims(unlabelled)[1]
    apart = [process(1 + n, rank=0, joining=f"2950{n}") for n in range(2)]
    assert rank_assignment.claims(apart)[1]


def test_a_rank_that_failed_unseen_takes_its_number_from_a_helper_that_outlived_the_launcher():
    resource_tracker, failed = process(2, 1), process(3, 1, rank=0, spawn_index=0, torch=True)
    failed.died_at = 5.0
    assert rank_assignment.add_unseen({0: resource_tracker}, [failed]) == {0: failed}


def test_a_rank_that_is_still_starting_keeps_its_number_when_another_fails_unseen():
    starting, failed = process(2, 1, env_rank=0), process(3, 1, rank=1, torch=True)
    failed.died_at = 5.0
    assert rank_assignment.add_unseen({0: starting}, [failed]) == {0: starting, 1: failed}
