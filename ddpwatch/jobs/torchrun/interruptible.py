"""Makes torch's rendezvous interruptible, and its errors clear."""

import errno
import functools
import math
import socket
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from ddpwatch import background
from ddpwatch.jobs.job import LaunchError
from ddpwatch.jobs.signals import Interrupted, Signals
from ddpwatch.model import UsageError

T = TypeVar("T")
HANDSHAKE_TIMEOUT_S = 10.0
_C10D_PORT = 29400


def _port_in_use(port: object) -> UsageError:
    advice = "choose another --master-port or --rdzv-endpoint"
    return UsageError(f"port {port} is already in use; {advice}")


def explain(error: BaseException) -> Exception:
    message = " ".join(str(e).partition("\n")[0] for e in (error, error.__cause__) if e)
    if "EADDRINUSE" in message or "address already in use" in message.lower():
        port = message.partition("port: ")[2].partition(",")[0]
        return _port_in_use(port or "for the rendezvous")
    if isinstance(error, (ValueError, AssertionError, OSError)) or "MIN:MAX" in message:
        message = message or "its arguments are not valid"
        return UsageError(f"torchrun: {message}; see `ddpwatch torchrun --help`")
    return LaunchError(f"the rendezvous failed: {type(error).__name__}: {message}")


def interruptibly(signals: Signals, action: Callable[[], T], limit_s: float = math.inf) -> T:
    """Run a call that blocks in C++, where Python's signal handlers would wait for it."""
    future = background.start(action)
    deadline = time.monotonic() + limit_s
    while not wait([future], 0.05).done:
        if signals.stops:
            raise Interrupted
        if time.monotonic() > deadline:
            raise LaunchError("the rendezvous does not answer")
    if error := future.exception():
        raise explain(error)
    return future.result()


def _is_taken(host: str, port: int) -> bool:
    """Says whether the address is this machine's, and something listens there."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(address)
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


class InterruptibleRegistry:
    """Wraps torch's rendezvous registry, since making a c10d handler blocks on the store."""

    def __init__(self, registry: Any, signals: Signals) -> None:
        self._registry = registry
        self._signals = signals

    def get_rendezvous_handler(self, parameters: Any) -> Any:
        make = functools.partial(self._registry.get_rendezvous_handler, parameters)
        if parameters.backend == "c10d" and parameters.get("store_type", "tcp") == "tcp":
            host, port = parse_rendezvous_endpoint(parameters.endpoint, _C10D_PORT)
            # torch takes whatever listens for another agent's store, and waits on it for ever.
            if port and _is_taken(host, port):
                try:
                    return interruptibly(self._signals, make, HANDSHAKE_TIMEOUT_S)
                except LaunchError:
                    raise _port_in_use(port) from None
        return interruptibly(self._signals, make)
