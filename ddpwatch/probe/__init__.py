"""Runs inside each rank, installed as `_ddpwatch_probe`. Standard library only, Python 3.8 and up.

Nothing here may raise into the script, change a result, or keep one of its objects alive.
"""

from __future__ import annotations

import os

from .probe import Probe

ONLY_WATCHED = "only-watched"  # a file beside the probe, if `ddpwatch.watch()` put it there
_probe: Probe | None = None
_may_rescue = True


def start(folder: str) -> None:
    global _probe, _may_rescue
    if os.path.isdir(folder):
        _may_rescue = not os.path.exists(os.path.join(os.path.dirname(folder), ONLY_WATCHED))
        _probe = Probe(folder)
        _probe.install()


def heartbeat() -> None:
    if _probe:
        _probe.heartbeat()


def pause(change: int) -> None:
    if _probe:
        _probe.pause(change)


def resume(step: int, objects: dict[str, object]) -> int:
    return _probe.resume(step, objects) if _probe and _may_rescue else step


def relay_to_stderr(descriptor: int) -> None:
    from . import stderr_relay

    stderr_relay.start(descriptor)
