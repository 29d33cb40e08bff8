"""Runs inside each rank, installed as `_ddpwatch_probe`. Standard library only, Python 3.8 and up.

Nothing here may raise into the script, change a result, or keep one of its objects alive.
"""

from __future__ import annotations

import os

from .probe import Probe

_probe: Probe | None = None


def start(folder: str) -> None:
    global _probe
    if os.path.isdir(folder):
        _probe = Probe(folder)
        _probe.install()


def heartbeat() -> None:
    if _probe:
        _probe.heartbeat()


def pause(change: int) -> None:
    if _probe:
        _probe.pause(change)


def resume(step: int, objects: dict[str, object]) -> int:
    return _probe.resume(step, objects) if _probe else step
