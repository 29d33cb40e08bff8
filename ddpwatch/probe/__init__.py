"""Runs inside each rank, installed as `_ddpwatch_probe`. Standard library only, Python 3.8 and up.

Nothing here may raise into the script, change a result, or keep one of its objects alive.
"""

from __future__ import annotations

import os
import sys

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
    if not _probe or not _may_rescue:
        return step
    return _probe.named_recovery().resume(step, objects, sys._getframe(2))


def resumable(iterable: object, objects: dict[str, object]) -> object:
    if not _probe or not _may_rescue:
        return iterable
    from .snapshots.resumable import Resumable

    return Resumable(_probe.named_recovery(), iterable, objects, sys._getframe(2))


def relay_to_stderr(descriptor: int) -> None:
    from . import stderr_relay

    stderr_relay.start(descriptor)
