"""Ports, as a constructed sysfs shows them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpwatch.diagnose import link_health
from ddpwatch.diagnose.link_health import Links
from ddpwatch.model import Cause, Snapshot, Tier, Verdict
from ddpwatch.model.links import LinkFault, PortReading
from ddpwatch.observe.resources import ports
from tests.support.infiniband import Fabric
from tests.support.samples import rank


@pytest.fixture
def fabric(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "ROOT", tmp_path)
    return Fabric(tmp_path)


def follow(fabric, start, *changes, busy=True):
    """Returns the reasons of the faults, where each change comes after a second of traffic."""
    links = Links()
    fabric.set("mlx5_0", **start)
    events = links.update(0, ports.read_all())
    for second, change in enumerate([{}, *changes, {}], 1):
        fabric.set("mlx5_0", **change)
        fabric.carry("mlx5_0", 1 << 30 if busy else 1000)
        events += links.update(second, ports.read_all())
    return [event.fields["reason"] for event in events]


DOWN, UP = {"state": "1: DOWN"}, {"state": "4: ACTIVE"}


@pytest.mark.parametrize(
    ("start", "changes", "reasons"),
    [
        ({}, [DOWN], ["is down"]),
        ({}, [{**DOWN, "link_downed": 1}, UP, {"link_downed": 2}], ["is down"]),
        ({"link_downed": 7}, [{"link_downed": 8}], ["went down and came back"]),
        ({}, [{"local_link_integrity_errors": 1}], ["has physical errors"]),
        (DOWN, [{}], []),
        ({"link_downed": 255, "local_link_integrity_errors": 15}, [{}], []),
        ({"link_downed": 9}, [{"link_downed": 0}], []),
        ({}, [{"port_xmit_wait": 10**9, "symbol_error": 3}], []),
        ({"link_downed": "N/A (no PMA)"}, [{"link_downed": 4}], []),
        ({}, [{"state": ""}], []),
    ],
    ids=str,
)
def test_a_busy_port(fabric, start, changes, reasons):
    assert follow(fabric, start, *changes) == reasons


def test_a_port_that_carried_only_the_fabrics_own_traffic_may_go_down(fabric):
    assert follow(fabric, {}, DOWN, busy=False) == []


@given(st.lists(st.tuples(st.sampled_from([True, False, None]), st.integers(0, 255)), max_size=20))
def test_a_port_without_traffic_never_has_a_fault(readings):
    links = Links()
    for second, (is_active, downed) in enumerate(readings):
        reading = PortReading("a", 1, is_active, {"link_downed": downed, "port_rcv_data": 10**12})
        assert links.update(second, [reading]) == []
    assert links.faults(99) == ()


@pytest.mark.parametrize(
    ("cause", "fault", "suspects"),
    [
        (Cause.COLLECTIVE_NEVER_ENDS, {"is_down": True}, (2,)),
        (Cause.COLLECTIVE_NEVER_ENDS, {"is_down": False, "age_s": 20.0}, (2,)),
        (Cause.COLLECTIVE_NEVER_ENDS, {"is_down": False, "age_s": 3600.0}, ()),
        (Cause.COLLECTIVE_MISMATCH, {"is_down": True}, ()),
    ],
)
def test_a_fault_is_tied_only_to_a_stall_that_it_can_explain(cause, fault, suspects):
    link = LinkFault("mlx5_0", 1, "is down", node=2, host="c", **fault)
    snapshot = Snapshot(tuple(rank(n, node=n) for n in range(3)), links=(link,))
    verdict = link_health.explain(Verdict(Tier.STUCK, cause, waiting=(0, 1, 2)), snapshot)
    assert verdict.suspects == suspects
    assert verdict.link == ("port 1 of mlx5_0 on c is down" if suspects else None)
