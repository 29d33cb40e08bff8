"""The rendezvous of torchrun's agents before each attempt, and their barrier after the last."""

import argparse
import contextlib
import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import psutil
from torch.distributed import TCPStore
from torch.distributed import run as torch_run

from ddpwatch.jobs.job import SPARE, LaunchError
from ddpwatch.jobs.signals import Interrupted, Signals
from ddpwatch.jobs.torchrun import interruptible, seats
from ddpwatch.model.nodes import NodeConfig
from ddpwatch.model.seats import PULSE_KEY, SeatLimits

JOINER_POLL_S = 1.0
CLOSE_TIMEOUT_S = 3.0
_KEPT_KEY_PREFIXES = ("ddpwatch/", "torchelastic/")  # ClusterClient's keys, and the agents' own


class AgentRendezvous:
    """Called by the watchdog's loop. Blocking calls run on a thread, so a signal interrupts."""

    def __init__(self, agent: Any, arguments: argparse.Namespace, signals: Signals) -> None:
        self._agent = agent
        self._signals = signals
        self._group = agent.get_worker_group()
        self._handler = self._group.spec.rdzv_handler
        self._min_nodes, max_nodes = torch_run.parse_min_max_nnodes(arguments.nnodes)
        self.one_node = max_nodes == 1
        self._static = self._handler.get_backend() == "static"
        # Whoever sets this is prepared to wait that long for a node to be replaced.
        self._waits_for_replacement = "join_timeout" in (arguments.rdzv_conf or "")
        self._stores: list[Any] = []
        self._joined = self.nodes_waiting = False
        self._polling = threading.Lock()
        self._shutdown = self._handler.shutdown
        self._limits: SeatLimits | None = None
        self._is_seated = False
        self._pulse_key = PULSE_KEY.format(job=self._handler.get_run_id())
        if not self.one_node and seats.can_reseat(self._handler):
            wait_s = self._handler.settings.timeout.join.total_seconds()
            self._limits = SeatLimits(
                self._min_nodes, max_nodes, wait_s if self._waits_for_replacement else 0
            )
            seats.stay_out_of_running_jobs(self._handler, self._pulse_key)
        if not self.one_node:
            # torch's launcher calls it on every node, and it blocks if the store has gone.
            self._handler.shutdown = lambda: True

    def meet(self, attempt: int, *, together: bool) -> NodeConfig | None:
        """`together` says that every other agent is ddpwatch's, and is doing the same."""
        return interruptible.interruptibly(self._signals, lambda: self._join(attempt, together))

    def take_seat(self, meeting: str, seat: int, count: int) -> NodeConfig | None:
        return interruptible.interruptibly(self._signals, lambda: self._sit(meeting, seat, count))

    def _sit(self, meeting: str, seat: int, count: int) -> NodeConfig | None:
        self._is_seated = True
        self.nodes_waiting = False
        # Slower nodes may have yet to read the last attempt's store.
        info, server = seats.meet(self._handler, meeting, seat, count)
        self._stores = [*self._stores[-1:], server]
        self._handler.next_rendezvous = lambda: info
        self._agent._rendezvous(self._group)
        return self._node_config()

    def part(self) -> None:
        if not self.one_node:
            with contextlib.suppress(Interrupted):
                interruptible.interruptibly(self._signals, self._agent._exit_barrier)

    def close(self) -> None:
        """Tell nodes that still wait to join that the job is over."""
        with contextlib.suppress(Interrupted, LaunchError):
            interruptible.interruptibly(self._signals, self._close, CLOSE_TIMEOUT_S)

    def _close(self) -> None:
        with self._polling:
            self._shutdown()

    def _join(self, attempt: int, together: bool) -> NodeConfig | None:
        # In a used store, ranks find the last attempt's addresses and connect to dead ranks.
        if self._joined and (self.one_node or (self._static and together)):
            if self._handler.use_agent_store:
                self._renew_store(attempt)
        else:
            with self._polling:
                if together:
                    self._forget_store()
                try:
                    self._agent._rendezvous(self._group)
                except seats.NoSeat:
                    return self._place(self._handler._store, SPARE, 0, 1)
                self.nodes_waiting = False
        if not self._joined and not self.one_node and not self._static:
            threading.Thread(target=self._poll, name="ddpwatch-joiners", daemon=True).start()
        self._joined = True
        return None if self.one_node else self._node_config()

    def _renew_store(self, attempt: int) -> None:
        group = self._group
        key = f"ddpwatch/port/{attempt}"
        if group.group_rank == 0:
            port = group.master_port
            if self._static and hasattr(TCPStore, "list_keys"):
                # Empty it in place: the user may have chosen the only port that is open.
                store = TCPStore(group.master_addr, port, wait_for_workers=False)
                for old in store.list_keys():
                    if not any(part in old for part in _KEPT_KEY_PREFIXES):
                        store.delete_key(old)
            else:
                timeout = timedelta(seconds=60)
                options = {"is_master": True, "multi_tenant": True, "wait_for_workers": False}
                self._stores = [TCPStore(group.master_addr, 0, timeout=timeout, **options)]
                port = self._stores[0].port
            group.store.delete_key(f"ddpwatch/port/{attempt - 1}")
            group.store.set(key, str(port))
        group.master_port = int(group.store.get(key))

    def _forget_store(self) -> None:
        """Makes the next rendezvous open a new store, as it does the first time."""
        if hasattr(self._handler, "_bootstrap_store_info"):
            # ClusterClient may be using the old one, and slower nodes have yet to read it.
            self._stores = [getattr(self._handler, "_shared_tcp_store_server", None)]
            self._handler._bootstrap_store_info = self._handler._shared_tcp_store_server = None

    def _poll(self) -> None:
        """Watches for nodes that wait to join, on a thread of its own."""
        while not self._is_seated:
            time.sleep(JOINER_POLL_S)
            with self._polling:
                try:
                    waiting = self._handler.num_nodes_waiting()
                    # Where agents can be given seats, those that come late wait as spares.
                    is_seated = self._limits and seats.has_begun(self._handler, self._pulse_key)
                    self.nodes_waiting = bool(waiting) and not (is_seated or self._is_seated)
                except Exception:
                    return  # torch's client does not reconnect, and the ranks may well train on

    def _node_config(self) -> NodeConfig | None:
        group = self._group
        store = group.store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if not isinstance(store, TCPStore):  # the rendezvous is in etcd or a file
            if not self._handler.use_agent_store:
                return None
            store = SimpleNamespace(host=group.master_addr, port=group.master_port)
        world = group.workers[0].world_size
        return self._place(store, group.group_rank, group.group_world_size, world)

    def _place(self, store: Any, index: int, count: int, world: int) -> NodeConfig:
        sockets = psutil.Process().net_connections("tcp")
        listening = {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN}
        min_nodes = 1 if self._waits_for_replacement else self._min_nodes
        return NodeConfig(
            store.host,
            store.port,
            self._handler.get_run_id(),
            index,
            count,
            world,
            hosts_store=store.port in listening,
            min_nodes=None if self._static else min_nodes,
            seats=self._limits,
        )
