"""A watchdog for PyTorch training jobs.

No script needs to import this. The functions here are the whole public Python API, and each
is harmless when the script runs without the watchdog.
"""

import operator
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["attempt", "heartbeat", "pause", "resume", "watch"]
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


def resume(step: int, **objects: object) -> int:
    """Names what a rescue keeps, and goes on from a rescue that is ahead of `step`.

    Call it on every rank, before the loop. Each object has `state_dict` and `load_state_dict`.
    Returns the number of optimizer steps done: the rescue's if it was loaded, or else `step`.
    """
    for name, thing in objects.items():
        if not all(hasattr(thing, method) for method in ("state_dict", "load_state_dict")):
            raise TypeError(f"ddpwatch.resume: `{name}` has no state_dict and load_state_dict")
    if "format" in objects:
        raise TypeError(
            "ddpwatch.resume: `format` is a key of the rescue itself; choose another name"
        )
    probe = sys.modules.get(_PROBE)
    if not hasattr(probe, "resume") or "torch" not in sys.modules or probe is None:
        return step
    return int(probe.resume(operator.index(step), objects))


def watch() -> None:
    """Starts a watcher for this process, where no launcher can be put in front, as in a notebook.

    It reports the line of a stall, and ends nothing. A second call does nothing more, and nor does
    one under the watchdog. Where it can't work, it warns.
    """
    from ddpwatch.watcher import start

    start.once(_PROBE)
