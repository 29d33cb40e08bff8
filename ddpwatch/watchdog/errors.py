"""Keeps an error of ddpwatch's own from reaching the job."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddpwatch.model import Outcome, Worker
from ddpwatch.report.events.log import EventLog


@contextlib.contextmanager
def contained(events: EventLog) -> Iterator[None]:
    """An error ends only the block, and each different one is logged once."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Exception):  # it may be the logging that is broken
            events.own_error("ddpwatch met an error of its own; the job goes on", error)


def _exit_code(pid: int) -> int | None:
    try:
        found = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return found and (found.si_status if found.si_code == os.CLD_EXITED else -found.si_status)


def poll(known: Sequence[Worker]) -> tuple[Outcome, list[Worker]]:
    """What the kernel says of the workers, for when their launcher can't be asked."""
    workers = [replace(w, exit_code=_exit_code(w.pid)) if w.exit_code is None else w for w in known]
    codes = {worker.exit_code for worker in workers}
    failed, done = any(codes), codes == {0}
    return Outcome.FAILED if failed else Outcome.SUCCEEDED if done else Outcome.RUNNING, workers
