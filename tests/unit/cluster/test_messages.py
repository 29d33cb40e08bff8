"""Messages between nodes, and the snapshot that they add up to."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.cluster import codec, members, node_config, packing
from ddpwatch.cluster.codec import MessageCodec, Unreadable
from ddpwatch.cluster.keyring import Keyring
from ddpwatch.cluster.members import Answer, Member
from ddpwatch.model import (
    GpuPoint,
    GpuSample,
    Outcome,
    Site,
    Snapshot,
    State,
    Tier,
    Verdict,
    encode,
    members_of,
    spans_of,
)
from ddpwatch.model.nodes import NodeConfig, NodeStage, NodeStatus, NodeSummary
from ddpwatch.report.incidents import incident_file
from tests.support.harness import ROOT
from tests.support.samples import rank

SECRET = b"s" * 32
STATUS = NodeStatus("b", "1.0", ranks=((2, 4, 1),))
RECORDED = sorted((ROOT / "tests/replays/recorded").glob("*.json"))


def test_a_message_is_hidden_and_opens_with_the_same_token():
    sender, receiver = (Keyring("job", "s\udcffcret").codec for _ in range(2))
    data = sender.seal("k", replace(STATUS, host="a-long-host-name"))
    assert b"a-long-host-name" not in data
    assert receiver.open("k", data, NodeStatus).ranks == STATUS.ranks


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (MessageCodec(b"o" * 32).seal("k", STATUS), "TOKEN"),
        (MessageCodec(SECRET).seal("another key", STATUS), "TOKEN"),
        (MessageCodec(SECRET).seal("k", STATUS) + b"x", "TOKEN"),
        (MessageCodec(SECRET).seal("k", [1]), "can't be read"),
        (json.dumps({"version": 99, "body": {}}).encode(), "another version"),
        (b" " * (codec.MAX_BYTES + 1), "too large"),
    ],
    ids=["token", "key", "altered", "shape", "version", "size"],
)
def test_a_message_that_is_not_ours_is_refused_with_the_reason(data, why):
    with pytest.raises(Unreadable, match=why):
        MessageCodec(SECRET).open("k", data, NodeStatus)


@given(st.integers(0, 300), st.binary(min_size=1, max_size=4))
def test_a_damaged_message_is_refused_or_unchanged(at, junk):
    data = MessageCodec(SECRET).seal("k", STATUS)
    try:
        assert (
            MessageCodec(SECRET).open("k", data[:at] + junk + data[at + 1 :], NodeStatus) == STATUS
        )
    except Unreadable as error:
        assert str(error)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_recorded_evidence_and_verdicts_cross_whole(path):
    incident, codec = incident_file.load(path), MessageCodec(SECRET)
    data = codec.seal("k", packing.pack(7, incident.snapshot, world=4))
    assert packing.Unpacker().unpack(codec.open("k", data, packing.Details)) == incident.snapshot
    assert packing.expand(packing.shorten(incident.verdict)) == incident.verdict


def test_details_with_a_missing_stack_are_refused():
    details = replace(packing.pack(1, Snapshot((rank(0),)), 2), rows=[5])
    with pytest.raises(ValueError, match="missing"):
        packing.Unpacker().unpack(details)


def test_a_large_world_keeps_each_gpus_peak_and_a_small_verdict():
    history = tuple(GpuPoint(120 - n, 94 if n == 77 else 60) for n in range(120))
    (gpu,) = packing.pack(1, Snapshot((), (GpuSample(0, history=history),)), 16384).snapshot.gpus
    assert len(gpu.history) < 10
    assert GpuPoint(43, 94) in gpu.history
    waiting = tuple(n for n in range(16384) if n != 9)
    verdict = Verdict(Tier.SILENT, "x", (9,), waiting=waiting, sites=(Site(waiting, True, None),))
    assert len(encode(packing.shorten(verdict))) < 1000


@given(st.lists(st.integers(0, 60), unique=True))
def test_spans_keep_every_rank(numbers):
    assert members_of(spans_of(sorted(numbers))) == sorted(numbers)


@pytest.mark.parametrize(
    ("member", "state", "unheard_s"),
    [
        (Member(1, STATUS, 12.0), State.UNREACHABLE, 12.0),
        (Member(1, replace(STATUS, stage=NodeStage.LEFT), 1.0), State.UNREACHABLE, 1.0),
        (Member(1, replace(STATUS, stage=NodeStage.AWAY), 99.0), State.UNREACHABLE, None),
        (Member(1, STATUS, 0.0), State.UNREACHABLE, None),
        (
            Member(1, replace(STATUS, summary=NodeSummary(Outcome.SUCCEEDED)), 99.0),
            State.EXITED,
            None,
        ),
    ],
    ids=["lost", "left", "a sidecar that stopped", "slow to answer", "finished"],
)
def test_a_node_without_details(member, state, unheard_s):
    own = Answer(1, Snapshot((rank(0), rank(1))), 0.0)
    ranks = members.merge({0: own}, [member], 5, 0.0).ranks
    assert [(r.state, r.unheard_s, r.host) for r in ranks[2:4]] == [(state, unheard_s, "b")] * 2
    assert (ranks[4].state, ranks[4].node) == (State.UNREACHABLE, None)


def test_ages_are_brought_to_one_moment():
    early, late = (Snapshot((rank(number, ended_s=1.0),)) for number in range(2))
    merged = members.merge({0: Answer(1, early, 100.0), 1: Answer(1, late, 104.0)}, [], 2, 105.0)
    assert [r.ended_s for r in merged.ranks] == [6.0, 2.0]


@pytest.mark.parametrize(("min_nodes", "short"), [(None, True), (3, True), (2, False)])
def test_only_an_elastic_job_goes_on_without_a_node(min_nodes, short):
    config = NodeConfig("a", 1, "job", 0, 3, min_nodes=min_nodes)
    assert bool(members.shortfall([Member(1, STATUS, 12.0), Member(2, STATUS)], config)) == short


@pytest.mark.parametrize(
    ("variables", "config"),
    [
        ("PET_MASTER_ADDR=a PET_NODE_RANK=1 PET_NNODES=4", ("a", 29637, 1, 4)),
        ("MASTER_ADDR=a MASTER_PORT=65500 RANK=0 WORLD_SIZE=2", ("a", 65363, 0, 2)),
        ("MASTER_ADDR=a GROUP_RANK=0 GROUP_WORLD_SIZE=1 RANK=0 WORLD_SIZE=8", None),
        ("MASTER_ADDR=a NODE_RANK=0 WORLD_SIZE=8", None),
        ("MASTER_ADDR=a RANK=2 WORLD_SIZE=2", None),
        ("MASTER_ADDR=a PET_NODE_RANK=0 PET_NNODES=1:4", None),
        ("RANK=0 WORLD_SIZE=2", None),
    ],
)
def test_a_config_from_the_usual_variables(variables, config):
    found = node_config.from_variables(dict(pair.split("=") for pair in variables.split()), None)
    assert (found and (found.host, found.port, found.index, found.count)) == config


def test_a_config_from_ranks_needs_a_world_that_is_not_all_here():
    assert node_config.from_ranks({}, ("s", 9), [4, 5], 8).index == 4
    assert node_config.from_ranks({}, ("s", 9), [0, 1], 2) is None
