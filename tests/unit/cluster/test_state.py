"""The nodes' agreement, on a fake store and clock."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpwatch.cluster.members import LOST_S
from ddpwatch.cluster.state import attempt_on_joining, next_attempt, record_result, withdraw_result
from ddpwatch.model import Action, Decision, End, Exit
from ddpwatch.model.nodes import AttemptResult, NodeStage
from tests.support.fake_cluster import FakeCluster

FAULT, REGROUP = AttemptResult(End.FAULT), AttemptResult(End.REGROUP)
RESTART = Decision(Action.RESTART)


def running(count=3, **options):
    cluster = FakeCluster(count, **options)
    cluster.run(1)
    return cluster


def faulted(**options):
    cluster = running(**options)
    cluster.propose(0, record_result, FAULT, 1)
    cluster.run(0.5)
    return cluster


def test_the_stores_node_leads_though_it_comes_last():
    cluster = running(started=[1, 2])
    assert cluster.leaders() == []
    cluster.start(0)
    cluster.run(0.5)
    assert cluster.leaders() == [0]
    assert sorted(cluster.nodes[0].view.members) == [1, 2]
    assert list(cluster.nodes[2].view.members) == [0]


def test_another_node_leads_if_the_stores_node_has_no_watchdog():
    cluster = running(started=[1, 2])
    cluster.run(3)
    assert cluster.leaders() == [1]
    cluster.start(0)
    cluster.run(30)
    assert cluster.leaders() == [1]


def test_the_loser_of_a_compare_and_set_follows_the_winner():
    cluster = running()
    cluster.cut_off = {0}
    cluster.run(LOST_S)
    cluster.store.before_swap = lambda: cluster.sync(2)
    cluster.run(1)
    assert (cluster.store.lost_swaps, cluster.leaders()) == (1, [2])
    assert cluster.nodes[1].view.leader.index == 2


def test_a_silence_shorter_than_the_limit_changes_no_leader():
    cluster = running()
    for _ in range(3):
        cluster.cut_off = {0}
        cluster.run(LOST_S - 1)
        cluster.cut_off = set()
        cluster.run(0.5)
    assert [state.leader for state in cluster.store.states] == [0]


def test_a_leader_that_was_cut_off_cannot_end_the_attempt_afterwards():
    cluster = running()
    cluster.cut_off = {0}
    assert cluster.propose(0, record_result, FAULT, 1)
    cluster.run(LOST_S + 1)
    cluster.cut_off = set()
    cluster.run(1)
    assert cluster.leaders() == [1]
    assert not cluster.nodes[0].proposing
    assert [(state.result, state.restarts) for state in cluster.store.states] == [(None, 0)] * 2


def test_a_result_that_loses_to_a_new_leaders_claim_is_not_acted_on():
    cluster = running()
    cluster.cut_off = {0}
    cluster.run(LOST_S)
    cluster.cut_off, cluster.store.before_swap = set(), lambda: cluster.sync(1)
    cluster.propose(0, record_result, FAULT, 1)
    cluster.sync(0)
    assert (cluster.store.lost_swaps, cluster.leaders()) == (1, [1])
    assert cluster.nodes[0].view.state.result is None


def test_a_new_leader_finishes_the_restart_that_the_old_one_began():
    cluster = faulted(min_nodes=2)
    cluster.cut_off = {0}
    for index in (1, 2):
        cluster.post(index, stage=NodeStage.READY)
    cluster.run(LOST_S + 1)
    assert cluster.propose(1, record_result, REGROUP, 5) is None
    cluster.propose(1, next_attempt, may_veto=True)
    cluster.run(0.5)
    assert (cluster.state.attempt, cluster.state.restarts, cluster.state.result) == (1, 1, None)


def test_only_the_leader_proposes_and_only_when_every_node_is_ready():
    cluster = faulted()
    cluster.post(1, stage=NodeStage.READY)
    cluster.post(2, stage=NodeStage.SAVED)
    cluster.run(0.5)
    assert cluster.propose(0, next_attempt, may_veto=True) is None
    cluster.post(2, stage=NodeStage.READY)
    cluster.run(0.5)
    assert cluster.propose(1, next_attempt, may_veto=True) is None
    assert cluster.propose(0, next_attempt, may_veto=True).complete


@pytest.mark.parametrize(
    ("min_nodes", "may_veto", "attempt"),
    [(None, True, 0), (3, True, 0), (2, True, 1), (None, False, 1)],
)
def test_a_lost_node_bars_a_restart_unless_the_job_can_do_without(min_nodes, may_veto, attempt):
    cluster = faulted(min_nodes=min_nodes)
    cluster.post(1, stage=NodeStage.READY)
    cluster.cut_off = {2}
    cluster.run(LOST_S + 1)
    state = cluster.propose(0, next_attempt, may_veto=may_veto)
    assert (state.attempt, state.final) == (attempt, not attempt)
    assert attempt or "without node 2 (n2)" in state.veto.reason


def test_one_nodes_veto_reaches_all_with_its_name_and_exit_code():
    cluster = faulted()
    cluster.post(1, stage=NodeStage.READY)
    cluster.post(
        2, stage=NodeStage.READY, veto=Decision(Action.KILL, "GPU 3 is lost", Exit.HARDWARE)
    )
    cluster.run(0.5)
    cluster.propose(0, next_attempt, may_veto=True)
    cluster.run(0.5)
    for node in cluster.nodes.values():
        assert node.view.state.veto == Decision(Action.KILL, "on node 2 (n2), GPU 3 is lost", 75)
        assert node.view.standing_result(node.status, cluster.state.epoch) is None


def test_a_verdict_and_its_restart_are_withdrawn_if_any_node_has_moved():
    cluster = faulted()
    assert cluster.propose(0, withdraw_result, RESTART) is None
    cluster.post(2, moved=True)
    cluster.run(0.5)
    cluster.propose(0, withdraw_result, RESTART)
    cluster.run(0.5)
    assert {(n.view.state.result, n.view.state.restarts) for n in cluster.nodes.values()} == {
        (None, 0)
    }


def test_a_late_node_does_not_take_an_earlier_result_for_its_own():
    cluster = faulted(started=[0, 1])
    late = cluster.start(2)
    cluster.run(0.5)
    assert late.view.standing_result(late.status, None) is None
    assert attempt_on_joining(late.view.state, by_rendezvous=False) == 1
    assert attempt_on_joining(late.view.state, by_rendezvous=True) == 0


def test_a_restarted_node_leads_only_once_it_has_the_jobs_attempt_number():
    cluster = faulted(started=[0])
    cluster.propose(0, next_attempt, may_veto=False)
    cluster.run(0.5)
    restarted = cluster.start(0)
    cluster.run(5)
    assert (cluster.leaders(), cluster.state.attempt) == ([], 1)
    cluster.post(0, attempt=attempt_on_joining(restarted.view.state, by_rendezvous=False))
    cluster.run(0.5)
    assert (cluster.leaders(), cluster.state.restarts) == ([0], 1)


def test_the_leader_restores_a_state_that_was_overwritten():
    cluster = faulted()
    (key,) = (key for key in cluster.store.values if "/state-" in key)
    sound = cluster.state
    cluster.store.values[key] = b'{"version":2,"body":{}}'
    cluster.sync(1)
    assert cluster.nodes[1].view.state.result == FAULT
    cluster.sync(0)
    assert cluster.state == replace(sound, version=sound.version + 1)


def _move(cluster, kind, index, other):
    node = cluster.nodes[index]
    if kind == "cut off or heal":
        cluster.cut_off ^= {index}
    elif kind == "restart":
        cluster.start(index)
    elif kind == "race":
        cluster.store.before_swap = None if index == other else lambda: cluster.sync(other)
        cluster.sync(index)
        cluster.store.before_swap = None
    elif kind == "wait":
        cluster.run(LOST_S if other else 1)
    elif kind == "end":
        for each in cluster.nodes:
            cluster.propose(each, record_result, AttemptResult(End.FAULT, barrier=bool(other)), 0)
    elif node.view.state:
        _follow(cluster)


def _follow(cluster):
    """What each node's loop does with what it has read."""
    for index, node in cluster.nodes.items():
        if state := node.view.state:
            stage = NodeStage.READY if state.result else NodeStage.WATCHING
            cluster.post(index, attempt=state.attempt, stage=stage)
            if state.result:
                cluster.propose(index, next_attempt, may_veto=False)


KINDS = st.sampled_from(["cut off or heal", "restart", "race", "wait", "end", "follow"])


@settings(max_examples=25)
@given(st.lists(st.tuples(KINDS, st.integers(0, 2), st.integers(0, 2)), min_size=8, max_size=20))
def test_an_attempt_ends_once_and_one_leader_emerges_whatever_the_network_does(moves):
    cluster = running()
    for move in moves:
        _move(cluster, *move)
        for node in cluster.nodes.values():
            assert node.view.state in (None, *cluster.store.states)
    cluster.cut_off = set()
    for _ in range(5):
        cluster.run(1)
        _follow(cluster)
    cluster.run(3)
    assert len(cluster.leaders()) == 1
    for before, after in pairwise(cluster.store.states):
        assert after.epoch == before.epoch
        if after.attempt == before.attempt:
            assert before.result in (None, after.result)
        else:
            assert (after.attempt, bool(before.result), after.result) == (
                before.attempt + 1,
                True,
                None,
            )
