"""How torchrun's agents meet before each attempt, and part after the last."""

import argparse
import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import psutil
from torch.distributed import TCPStore
from torch.distributed import run as torch_run

from ddpwatch.jobs.job import LaunchError
from ddpwatch.jobs.signals import Interrupted, Signals
from ddpwatch.jobs.torchrun import interruptible
from ddpwatch.model.nodes import NodeConfig

POLL_S, CLOSE_S = 1.0, 3.0
_KEPT = ("ddpwatch/", "torchelastic/")  # the exchange's keys, and the agents' own


class AgentRendezvous:
    def __init__(self, agent: Any, arguments: argparse.Namespace, signals: Signals) -> None:
        self._agent, self._signals = agent, signals
        self._group = agent.get_worker_group()
        self._handler = self._group.spec.rdzv_handler
        self._least, most = torch_run.parse_min_max_nnodes(arguments.nnodes)
        self._one_node, self._static = most == 1, self._handler.get_backend() == "static"
        # Whoever sets this is prepared to wait that long for a node to be replaced.
        self._patient = "join_timeout" in (arguments.rdzv_conf or "")
        self._stores: list[Any] = []
        self._met = self._waiting = False
        self._polling = threading.Lock()
        self._shutdown = self._handler.shutdown
        if not self._one_node:
            # torch's launcher calls it on every node, and it blocks if the store has gone.
            self._handler.shutdown = lambda: True

    def meet(self, attempt: int, *, together: bool) -> NodeConfig | None:
        """`together` says that every other agent is ddpwatch's, and is doing the same."""
        return interruptible.interruptibly(self._signals, lambda: self._meet(attempt, together))

    def part(self) -> None:
        if not self._one_node:
            with contextlib.suppress(Interrupted):
                interruptible.interruptibly(self._signals, self._agent._exit_barrier)

    def close(self) -> None:
        """Tell nodes that still wait to join that the job is over."""
        with contextlib.suppress(Interrupted, LaunchError):
            interruptible.interruptibly(self._signals, self._close, CLOSE_S)

    def nodes_waiting(self) -> bool:
        return self._waiting

    def _close(self) -> None:
        with self._polling:
            self._shutdown()

    def _meet(self, attempt: int, together: bool) -> NodeConfig | None:
        # In a used store, ranks find the last attempt's addresses and connect to the dead.
        if self._met and (self._one_node or (self._static and together)):
            if self._handler.use_agent_store:
                self._renew_store(attempt)
        else:
            with self._polling:
                if together:
                    self._forget_store()
                self._agent._rendezvous(self._group)
                self._waiting = False
        if not self._met and not self._one_node and not self._static:
            threading.Thread(target=self._poll, name="ddpwatch-joiners", daemon=True).start()
        self._met = True
        return None if self._one_node else self._seat()

    def _renew_store(self, attempt: int) -> None:
        group, key = self._group, f"ddpwatch/port/{attempt}"
        if group.group_rank == 0:
            port = group.master_port
            if self._static and hasattr(TCPStore, "list_keys"):
                # Emptied in place, for those who chose this port because it is the one that's open.
                store = TCPStore(group.master_addr, port, wait_for_workers=False)
                for old in store.list_keys():
                    if not any(part in old for part in _KEPT):
                        store.delete_key(old)
            else:
                self._stores = [
                    TCPStore(
                        group.master_addr,
                        0,
                        is_master=True,
                        multi_tenant=True,
                        wait_for_workers=False,
                        timeout=timedelta(seconds=60),
                    )
                ]
                port = self._stores[0].port
            group.store.delete_key(f"ddpwatch/port/{attempt - 1}")
            group.store.set(key, str(port))
        group.master_port = int(group.store.get(key))

    def _forget_store(self) -> None:
        """Makes the next rendezvous open a new one, as it does the first time."""
        if hasattr(self._handler, "_bootstrap_store_info"):
            # The exchange may be using the old one, and slower nodes have yet to read it.
            self._stores = [getattr(self._handler, "_shared_tcp_store_server", None)]
            self._handler._bootstrap_store_info = self._handler._shared_tcp_store_server = None

    def _poll(self) -> None:
        while True:
            time.sleep(POLL_S)
            with self._polling:
                try:
                    self._waiting = bool(self._handler.num_nodes_waiting())
                except Exception:
                    return  # torch's client does not reconnect, and the ranks may well train on

    def _seat(self) -> NodeConfig | None:
        group = self._group
        store = group.store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if isinstance(store, TCPStore):
            host, port = store.host, store.port
        elif self._handler.use_agent_store:  # the rendezvous is in etcd or a file
            host, port = group.master_addr, group.master_port
        else:
            return None
        sockets = psutil.Process().net_connections("tcp")
        return NodeConfig(
            host,
            port,
            self._handler.get_run_id(),
            group.group_rank,
            group.group_world_size,
            group.workers[0].world_size,
            hosts=any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets),
            least=None if self._static else 1 if self._patient else self._least,
        )
