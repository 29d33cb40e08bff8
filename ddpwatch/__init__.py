"""A watchdog for PyTorch training jobs.

No script needs to import this. The three functions here are the whole public Python API, and each
is harmless when the script runs without the watchdog.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["attempt", "heartbeat", "pause"]
__version__ = "0.1.0"

_PROBE = "_ddpwatch_probe"


def attempt() -> int:
    """How many times ddpwatch has restarted this job: 0 at first, and without the watchdog."""
    value = os.environ.get("DDPWATCH_ATTEMPT", "")
    return int(value) if value.isdecimal() and len(value) < 10 else 0


def heartbeat() -> None:
    """Count as progress, for long work that has no collective and no optimizer step."""
    if probe := sys.modules.get(_PROBE):
        probe.heartbeat()


@contextmanager
def pause() -> Iterator[None]:
    """Stop the watchdog's clocks, for the whole job, while the `with` block runs."""
    probe = sys.modules.get(_PROBE)
    if probe:
        probe.pause(+1)
    try:
        yield
    finally:
        if probe:
            probe.pause(-1)
