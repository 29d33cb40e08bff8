"""How torchrun's agents meet before each attempt, and part after the last."""

import argparse
import contextlib
import time
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore
from torch.distributed import run as torch_run

from ddpwatch.jobs import rendezvous
from ddpwatch.jobs.signals import Interrupted, Signals


class Meeting:
    def __init__(self, agent: Any, arguments: argparse.Namespace, signals: Signals) -> None:
        self._agent, self._signals = agent, signals
        self._group = agent.get_worker_group()
        self._handler = self._group.spec.rdzv_handler
        self._one_node = torch_run.parse_min_max_nnodes(arguments.nnodes)[1] == 1
        self._store: Any = None
        self._starts = 0
        self._next_poll = 0.0

    def meet(self) -> None:
        rendezvous.interruptibly(self._signals, self._meet)

    def part(self) -> None:
        if not self._one_node:
            with contextlib.suppress(Interrupted):
                rendezvous.interruptibly(self._signals, self._agent._exit_barrier)

    def _meet(self) -> None:
        if not self._starts or not self._one_node:
            self._agent._rendezvous(self._group)
        if self._starts and self._handler.use_agent_store:
            self._fresh_store()
        self._starts += 1

    def _fresh_store(self) -> None:
        """In a used store, ranks find the last attempt's addresses and connect to the dead."""
        group = self._group
        static = self._handler.get_backend() == "static"
        if static and self._one_node and hasattr(TCPStore, "list_keys"):
            # Emptied in place, for those who chose this port because it is the one that is open.
            store = TCPStore(group.master_addr, group.master_port, wait_for_workers=False)
            for key in store.list_keys():
                store.delete_key(key)
            return
        key = f"ddpwatch/store/{self._starts if static or self._one_node else ''}"
        if group.group_rank == 0:
            self._store = TCPStore(
                group.master_addr,
                0,
                is_master=True,
                multi_tenant=True,
                wait_for_workers=False,
                timeout=timedelta(seconds=60),
            )
            group.store.set(key, str(self._store.port))
        group.master_port = int(group.store.get(key))

    def nodes_waiting(self) -> bool:
        if self._one_node or time.monotonic() < self._next_poll:
            return False
        self._next_poll = time.monotonic() + 1
        try:
            return bool(self._handler.num_nodes_waiting())
        except Exception:
            return False  # a lost rendezvous store is no reason to end ranks that still train
