"""Holds the training thread after an optimizer's step, while the watchdog lets a GPU cool."""

from __future__ import annotations

import math
from time import monotonic, sleep
from typing import Callable

from .process import ProbedProcess
from .protocol import Request

DEFAULT_TIMEOUT_S = 600.0


def position(process: ProbedProcess) -> int:
    """A script with no optimizer is held at a heartbeat."""
    return process.progress.steps or process.progress.heartbeats


def step_to_hold_at(request: Request) -> float:
    """A hold lapses by itself, so that no rank waits for a watchdog that has gone."""
    hold = request.get("hold")
    return hold["step"] if hold and monotonic() < hold["until"] else math.inf


def hold(process: ProbedProcess, pause: Callable[[int], None]) -> None:
    """Unless every rank is held, another may wait for this one. That must never time out."""
    timeouts = [group.timeout_s for group in list(process.recorder.known.by_name.values())]
    limit_s = min(filter(None, timeouts), default=DEFAULT_TIMEOUT_S) / 2
    began = monotonic()
    process.is_held = True
    pause(+1)
    try:
        while position(process) >= step_to_hold_at(request := process.mailbox.request()):
            asked = request.get("hold")
            if asked and asked["whole"]:
                began = monotonic()
            elif monotonic() - began > limit_s:
                return
            sleep(0.05)
    finally:
        process.is_held = False
        pause(-1)
