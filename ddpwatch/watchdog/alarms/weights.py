"""Tells the probes whether to check their weights, and how often."""

import contextlib

from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.probe.protocol import WeightsRequest
from ddpwatch.settings import Settings

INTERVAL_S = 1.0
NODES_A_SECOND = 8  # whose fingerprints the leader reads


def ask_for_checks(settings: Settings, heartbeats: Heartbeats, nodes: int = 1) -> None:
    how: WeightsRequest = {
        "cuda": settings.check_weights_cuda,
        "interval_s": max(INTERVAL_S, nodes / NODES_A_SECOND),
    }
    with contextlib.suppress(OSError):  # it goes out with the next request
        heartbeats.tell(weights=None if settings.check_weights == "off" else how, unsound=None)
