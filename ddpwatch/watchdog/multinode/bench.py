"""An agent without a seat waits here, as a spare or because its node has been excluded."""

import time

from ddpwatch.cluster.keyring import Keyring
from ddpwatch.cluster.members import LOST_S
from ddpwatch.cluster.spares import SpareClient
from ddpwatch.jobs.job import LaunchError
from ddpwatch.jobs.signals import Interrupted
from ddpwatch.model import Event, EventName
from ddpwatch.model.nodes import NodeConfig
from ddpwatch.model.seats import Summons
from ddpwatch.watchdog.context import RunContext

NO_PULSE_S = 120.0
LINGER_S = 1.5  # for the others to read the end, if the store runs in this process


class JobOver(Exception):
    """The job has ended on the other nodes."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


def await_seat(
    context: RunContext, config: NodeConfig, keyring: Keyring, *, retired: bool
) -> Summons:
    """An excluded agent stays too: it may serve the store, and a scheduler would restart it."""
    message = "the job has all its nodes, so this one waits as a spare"
    if retired:
        message = "this node is excluded; it runs no ranks, and waits for the job's end"
    context.emit(Event(EventName.NODE_WAITING, message, {"excluded": retired}))
    client = SpareClient(config, keyring, context.identity.node, available=not retired)
    try:
        return _wait(context, config, client)
    finally:
        _say_goodbye(client)


def _wait(context: RunContext, config: NodeConfig, client: SpareClient) -> Summons:
    pulse = None
    pulsed_at = time.monotonic()
    while client.summons is None:
        client.connection.check()
        if client.pulse != pulse:
            pulse = client.pulse
            pulsed_at = time.monotonic()
            context.publisher.shared_id = pulse.epoch if pulse else None
        if pulse and pulse.exit_code is not None:
            context.signals.sleep(LINGER_S if config.hosts_store else 0)
            raise JobOver(pulse.exit_code)
        if context.signals.stops:
            raise Interrupted
        if client.connection.silent_s >= LOST_S or time.monotonic() - pulsed_at > NO_PULSE_S:
            raise LaunchError("the job's other nodes have gone, and have not said how it ended")
        context.signals.sleep(0.03)
    return client.summons


def _say_goodbye(client: SpareClient) -> None:
    """Waits for one more round, so that the leader gives no seat to an agent that has left."""
    connection = client.connection
    client.available = False
    rounds = connection.rounds
    deadline = time.monotonic() + 0.5
    while connection.rounds < rounds + 2 and time.monotonic() < deadline:
        connection.wake()
        time.sleep(0.005)
    connection.close()
