"""With no token, a process that only reaches the test's own store learns and changes nothing."""

from datetime import timedelta

from torch.distributed import TCPStore

from ddpwatch.cluster.keyring import Keyring
from ddpwatch.cluster.store import Store
from ddpwatch.model import End
from ddpwatch.model.nodes import AttemptResult, ClusterState
from tests.scenarios.test_node_faults import has_met_the_others
from tests.support.harness import wait_for
from tests.support.jobs import job, unharmed

SCRIPT = job("""
    while RANK == 1 and not os.path.exists("go"):
        compute(0.1)
    train(1)
""")


def test_an_outsider_can_neither_read_nor_forge(loopback):
    runs = loopback.torchrun(SCRIPT, nodes=2)
    wait_for(lambda: all(map(has_met_the_others, runs)))
    runs[0].await_event("stall_detected")
    store = TCPStore("127.0.0.1", loopback.port, timeout=timedelta(seconds=10))
    keys = [key for key in store.list_keys() if key.startswith("ddpwatch/")]
    stored = {key: store.get(key) for key in keys}
    assert any("/details/" in key and len(value) > 500 for key, value in stored.items())
    assert not [key for key, value in stored.items() if b"train.py" in value]

    # It applies for each node's place, as a node would, and then signs with what it has.
    (state_key,) = (key for key in keys if "/state-" in key)
    keyring = Keyring(state_key.split("/")[1], None)
    status_key = next(key for key in keys if key.endswith("/status/0"))

    def let_the_leader_answer():
        for _ in range(4):
            before = store.get(status_key)
            wait_for(lambda before=before: store.get(status_key) != before)

    for index in (0, 1):
        keyring.enter(Store(store, lambda: True), index, 0)
        let_the_leader_answer()
        assert keyring.enter(Store(store, lambda: True), index, 0) is None
    keyring.take(bytes(32))
    ending = AttemptResult(End.SUCCEEDED)
    forged = keyring.codec.seal(state_key, ClusterState("forged", 0, 0, leader=0, result=ending))
    store.set(state_key, forged)
    wait_for(lambda: store.get(state_key) != forged)
    (runs[1].folder / "go").touch()
    for run in runs:
        unharmed(run, ranks=1, pause_s=0)
