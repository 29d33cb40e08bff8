"""Real cluster clients on a store in memory, with a clock and a network that the test controls."""

from dataclasses import replace
from unittest import mock

from ddpwatch.cluster.client import ClusterClient
from ddpwatch.cluster.keyring import Keyring
from ddpwatch.cluster.store import Store
from ddpwatch.model.nodes import ClusterState, NodeConfig, NodeStatus

ROUND_S = 0.25


class FakeTcpStore:
    def __init__(self):
        self.values, self.states, self.lost_swaps = {}, [], 0
        self.before_swap = None  # runs once, between a node's read of the state and its write

    def multi_set(self, keys, values):
        self.values.update(zip(keys, values, strict=True))

    def multi_get(self, keys):
        return [self.values[key] for key in keys]

    def delete_key(self, key):
        self.values.pop(key, None)

    def compare_set(self, key, expected, wanted):
        changes_state = "/state-" in key and expected
        if changes_state and self.before_swap:
            interruption, self.before_swap = self.before_swap, None
            interruption()
        if self.values.get(key, b"") == expected:
            self.values[key] = wanted
            if changes_state:
                self.states.append(Keyring("job", "token").codec.open(key, wanted, ClusterState))
        elif changes_state:
            self.lost_swaps += 1
        return self.values[key]


class FakeCluster:
    """Node 0 hosts the store. Nodes that are not `started` can come late, with `start`."""

    def __init__(self, count, started=None, min_nodes=None):
        self.now, self.count, self.min_nodes = 0.0, count, min_nodes
        self.store, self.nodes, self.cut_off, self._stores = FakeTcpStore(), {}, set(), {}
        for index in range(count) if started is None else started:
            self.start(index)

    @property
    def state(self):
        return self.store.states[-1] if self.store.states else None

    def start(self, index, attempt=0):
        config = NodeConfig("store", 1, "job", index, self.count, None, index == 0)
        config, status = (
            replace(config, min_nodes=self.min_nodes),
            NodeStatus(f"n{index}", "1", attempt),
        )
        with mock.patch("ddpwatch.cluster.client.StoreConnection", lambda *_: _Connection()):
            self.nodes[index] = ClusterClient(
                config, Keyring("job", "token"), status, 0, clock=lambda: self.now
            )
        self._stores[index] = Store(self.store, lambda: True)
        return self.nodes[index]

    def post(self, index, **changes):
        self.nodes[index].post(replace(self.nodes[index].status, **changes))

    def sync(self, index):
        if index not in self.cut_off:
            self.post(index)
            self.nodes[index].sync(self._stores[index])

    def run(self, seconds):
        for _ in range(round(seconds / ROUND_S)):
            self.now += ROUND_S
            for index in sorted(self.nodes):
                self.sync(index)

    def propose(self, index, transition, *arguments, **options):
        """Returns the state that was proposed, if the transition gave one."""
        node = self.nodes[index]
        node.propose(
            node.view.state, state := transition(node.view, node.status, *arguments, **options)
        )
        return state

    def leaders(self):
        """The nodes that can reach the store, and believe that they lead."""
        return [i for i, node in self.nodes.items() if node.leads and i not in self.cut_off]


class _Connection:
    rounds, store_restarts, silent_s = 0, 0, 0.0

    def start(self):
        """It has no thread."""

    def wake(self):
        """The test decides when a round happens."""
