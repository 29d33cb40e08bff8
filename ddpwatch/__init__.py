"""A watchdog for PyTorch training jobs.

No script needs to import this. The functions here are the whole public Python API, and each
is harmless when the script runs without the watchdog.
"""

import operator
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

__all__ = ["attempt", "heartbeat", "pause", "resumable", "resume", "watch"]
__version__ = "0.1.0"

_PROBE = "_ddpwatch_probe"
_ACCESSORS = (
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
    ("bit_generator",),
)
_Item = TypeVar("_Item")


def attempt() -> int:
    """Returns how many times ddpwatch has restarted this job.

    Without the watchdog, that is always 0.
    """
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


def resumable(iterable: Iterable[_Item], /, **objects: object) -> Iterable[_Item]:
    """Yields the items that are not yet done, so that a restart ends with the same result.

    Call it on every rank. Name everything that the loop changes: objects with `state_dict` and
    `load_state_dict`, dicts, lists and random generators. They are restored in place. Calls nest.
    """
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        raise TypeError("ddpwatch.resumable: give it what the loop runs over, such as range(steps)")
    _check("resumable", objects)
    probe = sys.modules.get(_PROBE)
    if probe is None or not hasattr(probe, "resumable") or "torch" not in sys.modules:
        return iterable
    return cast("Iterable[_Item]", probe.resumable(iterable, objects))


def resume(step: int, **objects: object) -> int:
    """Names what a snapshot keeps, and goes on from one that is not behind `step`.

    Call it on every rank, before the loop. It takes the same objects as `resumable`. Returns the
    number of steps done: the snapshot's if one was loaded, or else `step`.
    """
    _check("resume", objects)
    probe = sys.modules.get(_PROBE)
    if probe is None or not hasattr(probe, "resume") or "torch" not in sys.modules:
        return step
    return int(probe.resume(operator.index(step), objects))


def _check(function: str, objects: dict[str, object]) -> None:
    for name, thing in objects.items():
        if name in ("format", "step"):
            raise TypeError(
                f"ddpwatch.{function}: `{name}` is a key of the rescue itself; choose another name"
            )
        has_state = any(all(hasattr(thing, each) for each in names) for names in _ACCESSORS)
        if not has_state and not isinstance(thing, (dict, list)):
            raise TypeError(
                f"ddpwatch.{function}: `{name}` has no state_dict and load_state_dict, so it can't"
                " be restored in place. Keep numbers, tensors and arrays in a dict, and name that"
            )


def watch() -> None:
    """Starts a watcher for this process, where no launcher can be put in front, as in a notebook.

    It reports the line of a stall, and ends nothing. A second call does nothing more, and nor does
    one under the watchdog. Where it can't work, it warns.
    """
    from ddpwatch.report_only import start

    start.once(_PROBE)
