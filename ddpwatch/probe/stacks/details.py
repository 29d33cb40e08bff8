"""What a probe adds to its report during a stall: every thread, and what each waits for."""

from __future__ import annotations

import signal
import threading
from types import FrameType
from typing import Iterator

from .. import frames, torch_api
from ..hooks import origins
from ..protocol import Report
from ..recorder.reader import Recorder, spans
from . import init_args, source

MIN_STILL_S = 0.4
DEFAULT_TIMEOUT_S = 600  # torch's shortest default; a script that sets less may expect it to fire


def threads(
    current: dict[int, FrameType], training: int, recorder: Recorder, still_s: float, idle: str
) -> Report:
    known = frames.python_threads()
    idents = frames.distinct(current, training)
    timeouts = [group.timeout_s for group in recorder.known.by_name.values() if group.timeout_s]
    short_timeout = min(timeouts, default=DEFAULT_TIMEOUT_S) < DEFAULT_TIMEOUT_S
    owners = origins.Owners(current.get(training), known.get(training) is threading.main_thread())
    described = []
    for ident in idents[: frames.MAX_THREADS]:
        frame = current[ident]
        thread = frames.thread(known.get(ident), frame, ident == training)
        is_scripts = owners.is_scripts(known.get(ident), frame)
        thread.update(started_by_script=is_scripts is True, started_by_library=is_scripts is False)
        thread["awaits_tasks"] = origins.awaits_tasks(known.get(ident))
        if still_s > MIN_STILL_S:
            thread["awaits_process"] = source.awaits_process(frame, thread["call"])
        if recorder.known.by_name and still_s > MIN_STILL_S:
            thread["awaits_work"] = source.awaits_work(frame, thread["call"])
            waits = thread["awaits_work"] or "/torch/distributed/" in frame.f_code.co_filename
            if short_timeout and (waits or ident == training):
                thread["catches"] = source.catches_timeout(frames.walk(frame))
        if idle and ident == training:
            thread["idle"] = idle
        described.append(thread)
    if idle and training not in current:  # at Python's own prompt
        described.insert(0, {"name": "MainThread", "training": True, "idle": idle})
    return {
        "threads": described,
        "threads_cut": len(idents) > frames.MAX_THREADS,
        "libraries_children": owners.libraries_children(),
        "fork_server": origins.fork_server(),
    }


def wait(stack: list[FrameType], still_s: float) -> Report:
    """Returns what the training thread, whose frames are `stack`, is blocked in."""
    found: Report = {"alarm": signal.getitimer(signal.ITIMER_REAL)[0] > 0}
    if still_s <= MIN_STILL_S or not torch_api.imported():
        return found
    if call := torch_api.blocking_call(stack):
        call["spans"] = spans(call.pop("members"))
        found["call"] = call
        found["init"] = init_args.read(stack)
    if (whole := torch_api.destroys_world(stack)) is not None:
        found["has_more_to_do"] = not whole or source.has_more_to_do(stack)
    places = ((frame, frame.f_lineno) for frame in _down_to_main(stack))
    found["in_loop"] = source.in_loop(places)
    return found


def _down_to_main(stack: list[FrameType]) -> Iterator[FrameType]:
    """Leaves out the frames of a launcher that runs the script with runpy."""
    for frame in stack:
        yield frame
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return
