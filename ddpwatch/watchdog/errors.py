"""Keeps an error of ddpwatch's own from reaching the job."""

import contextlib
from collections.abc import Iterator

from ddpwatch.report.events.log import EventLog


@contextlib.contextmanager
def contained(events: EventLog) -> Iterator[None]:
    """An error ends only the block, and each different one is logged once."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Exception):  # it may be the logging that is broken
            events.own_error("ddpwatch met an error of its own; the job goes on", error)
