"""Lets agents meet in the seats that the job's leader has given them, in place of torch's order.

torch's c10d rendezvous takes the first nodes to come, and numbers them by name. So a spare could
displace a sound node, and no node could be left out or given other ranks.
"""

from typing import Any

from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous import dynamic_rendezvous as dynamic


class NoSeat(Exception):
    """The job has all the nodes that it needs."""


def can_reseat(handler: Any) -> bool:
    is_dynamic = hasattr(handler, "_op_executor") and hasattr(handler, "_bootstrap_store_info")
    return is_dynamic and isinstance(handler._store, TCPStore)


def stay_out_of_running_jobs(handler: Any, pulse_key: str) -> None:
    """Makes the handler's next rendezvous raise NoSeat, if the job has begun without this agent."""
    run = handler._op_executor.run

    def run_unless_begun(operation: Any, *arguments: Any) -> None:
        def decide(context: Any, deadline: float) -> Any:
            action = operation(context, deadline)
            if context.node in context.state.participants:
                return action
            if action is dynamic._Action.ADD_TO_REDUNDANCY_LIST or has_begun(handler, pulse_key):
                raise NoSeat
            return action

        run(decide if isinstance(operation, dynamic._RendezvousJoinOp) else operation, *arguments)

    handler._op_executor.run = run_unless_begun


def has_begun(handler: Any, key: str) -> bool:
    return bool(handler._store.check([key])) and len(handler._store.get(key)) > 1


def meet(handler: Any, meeting: str, seat: int, count: int) -> tuple[Any, Any]:
    """Returns what torch's rendezvous would, and the ranks' new store if this node serves it."""
    store = PrefixStore(f"ddpwatch.seats.{meeting}", handler._store)
    address = handler._this_node.addr
    server = None
    if seat == 0 and handler.use_agent_store:
        server = TCPStore(address, 0, is_master=True, multi_tenant=True, wait_for_workers=False)
    port = {"server_port": server.port} if server else {}
    return RendezvousInfo(
        store, seat, count, RendezvousStoreInfo.build(seat, store, address, **port)
    ), server
