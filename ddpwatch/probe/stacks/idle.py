"""Whether a process only waits for its user or for a request, as far as its frames say.

The watchdog decides whether the whole job is idle. Nothing here runs the script's code.
"""

from __future__ import annotations

import ast
import itertools
import re
import sys
from types import FrameType
from typing import Any

from .. import files, frames
from ..hooks import origins
from . import awaited, listening, source, variables

USER = "user"
REQUEST = "request"
_INSIDE_TORCH = re.compile(r"/torch/(nn|autograd|optim|cuda|utils/data|distributed/(?!elastic))")
_KERNEL = re.compile(
    r"/(ipykernel/kernelapp|IPython/terminal/\w+|idlelib/run|asyncio/__main__)\.py$"
)
# Functions that read a line from the user, by the end of their file's name.
_PROMPTS = {
    "raw_input": "/code.py",
    "multiline_input": "/_pyrepl/readline.py",
    "_input_request": "/ipykernel/kernelbase.py",
}
_SERVER_PACKAGE = re.compile(
    r"-packages/(uvicorn|uvloop|hypercorn|gunicorn|waitress|cheroot|gevent|grpc|gradio)/"
)
# Functions of those packages that return only when the server stops.
_SERVES = ("run", "serve", "serve_forever", "wait_for_termination", "block_thread")
_RUNS_HANDLERS = ("/socketserver.py", "/concurrent/futures/thread.py", "/_backends/_asyncio.py")
_SLEEPS = re.compile(r"\bsleep\(|\bsignal\.pause\(")


class IdleReader:
    """Asked for each detailed report, under the probe's lock. Keeps no frame alive."""

    def __init__(self) -> None:
        self._at_prompt = False

    def read(self, current: dict[int, FrameType], main: int, training: int) -> tuple[int, str]:
        """Returns the thread that stands for the process, and USER or REQUEST if it is idle.

        While one thread waits for work, another may be at it, and then stands for the process.
        """
        stacks = {ident: list(frames.walk(frame)) for ident, frame in current.items()}
        waiting = training
        kind = _waits_for(stacks, training)
        if not kind and training != main:
            waiting = main
            kind = _waits_for(stacks, main)
        if kind == USER and not self._at_prompt:
            source.forget()
        self._at_prompt = kind == USER
        if not kind:
            return training, ""
        for ident in frames.distinct(current, training)[: frames.MAX_THREADS]:
            if ident != waiting and _is_at_work(stacks[ident], kind, trains=ident == training):
                return ident, ""
        return waiting, kind


def _file(frame: FrameType) -> str:
    return frame.f_code.co_filename


def _line(stack: list[FrameType]) -> str:
    """Returns the innermost line outside the standard library."""
    own = next(filter(source.is_own, stack), None)
    return files.line(_file(own), own.f_lineno).partition("#")[0] if own else ""


def _inside_torch(stack: list[FrameType]) -> bool:
    return any(_INSIDE_TORCH.search(_file(frame)) for frame in stack)


def _library_frames(stack: list[FrameType]) -> list[FrameType]:
    """Returns those inside the script's innermost call."""
    return list(itertools.takewhile(lambda frame: not source.is_scripts(frame), stack))


def _waits_for(stacks: dict[int, list[FrameType]], ident: int) -> str:
    stack = stacks.get(ident, [])
    if not stack:  # before 3.13, Python's own prompt runs no Python
        return USER if hasattr(sys, "ps1") else ""
    if _inside_torch(stack):
        return ""
    if _is_prompt(stack):
        return USER
    return REQUEST if _serves(stack) or _waits_for_server(stack, stacks) else ""


def _is_prompt(stack: list[FrameType]) -> bool:
    """A cell that is running has a frame of the script's inside the kernel's."""
    return any(
        _KERNEL.search(_file(frame))
        or _file(frame).endswith(_PROMPTS.get(frame.f_code.co_name, "\0"))
        for frame in _library_frames(stack)
    )


def _kind(stack: list[FrameType]) -> tuple[str, dict[str, Any]]:
    found = awaited.read(stack, float("inf")) or {}
    if not found and source.is_scripts(stack[0]) and _SLEEPS.search(_line(stack)):
        return "sleep", found
    return ("queue" if _in_zmq(stack[0]) else found.get("kind", "")), found


def _in_zmq(frame: FrameType) -> bool:
    """Says whether it receives from a ZeroMQ socket."""
    if "-packages/zmq/" in _file(frame):
        return frame.f_code.co_name.startswith("recv")
    call = getattr(source.syntax(frame), "value", None)
    method: Any = getattr(call, "func", None)
    if not isinstance(method, ast.Attribute) or not method.attr.startswith("recv"):
        return False
    return type(source.value_in(frame, method.value)).__module__.startswith("zmq")


def _selected(frame: FrameType) -> list[int]:
    """Returns the descriptors that the frame waits on, in a selector or in `select.select`."""
    if _file(frame).endswith("/selectors.py"):
        table = vars(variables.of(frame).get("self", frames)).get("_fd_to_key")
        return list(table)[: listening.MAX_DESCRIPTORS] if type(table) is dict else []
    call = getattr(source.syntax(frame), "value", None)
    if not isinstance(call, ast.Call) or getattr(call.func, "attr", "") != "select":
        return []
    values = [source.value_in(frame, node) for each in call.args[:1] for node in ast.walk(each)]
    values += [item for value in values if type(value) is list for item in value]
    return [awaited.descriptor(value) for value in values[: listening.MAX_DESCRIPTORS]]


def _in_server_package(inner: list[FrameType]) -> bool:
    for frame in inner:
        known = _SERVER_PACKAGE.search(_file(frame))
        if known and frame.f_code.co_name in _SERVES:
            return True
        if not known and source.is_own(frame):
            return False  # a handler that was installed with pip
    return False


def _serves(stack: list[FrameType]) -> bool:
    """Says whether the thread waits for a request, and will wait there again for the next."""
    inner = _library_frames(stack)
    if _in_server_package(inner):
        return True
    names = {frame.f_code.co_name for frame in inner}
    if [frame.f_code.co_name for frame in stack[:2]] == ["select", "serve_forever"]:
        return True  # also over UDP, where no socket listens
    if any(map(listening.listens, _selected(stack[0]))):
        return "run_forever" in names or source.recurs(stack)
    kind, found = _kind(stack)
    if kind == "accept":
        return source.recurs(stack)
    if _in_zmq(stack[0]) and any(
        "bind" in f.f_code.co_names for f in filter(source.is_scripts, stack)
    ):
        return source.recurs(stack) and not source.trains(stack)
    # On a connection that a client keeps open.
    reads = kind in ("socket", "pipe") and "send" not in _line(stack)
    if not reads or not listening.was_accepted(found.get("descriptor", -1)):
        return False
    return "handle_one_request" in names or (source.recurs(stack) and not source.trains(stack))


def _waits_for_server(stack: list[FrameType], stacks: dict[int, list[FrameType]]) -> bool:
    """Says whether the thread only rests, or takes requests from another thread that serves."""
    kind, found = _kind(stack)
    exits = stack[0].f_code.co_name == "_shutdown"  # Python joins the threads that are no daemons
    if kind not in ("thread", "queue", "event", "sleep") and not exits:
        return False
    servers = [
        thread
        for ident, thread in frames.python_threads().items()
        if (other := stacks.get(ident)) and other is not stack
        if origins.started_by_script(thread) or any(map(source.is_scripts, other))
        if _serves(other)
    ]
    if exits:
        return not all(thread.daemon for thread in servers)
    if kind == "thread" or not servers:
        return any(thread.name == found.get("name") for thread in servers)
    if kind == "queue":
        return source.recurs(stack) and not source.trains(stack)
    return source.only_rests(stack)


def _is_at_work(stack: list[FrameType], kind: str, *, trains: bool) -> bool:
    """Judges a thread beside one that waits for `kind`. `trains` says that it has taken steps."""
    if not any(map(source.is_scripts, stack)):
        return False
    if _inside_torch(stack):
        return True
    handles = kind == REQUEST and any(_file(frame).endswith(_RUNS_HANDLERS) for frame in stack)
    if not (trains or handles or source.trains(stack)) or _serves(stack):
        return False
    return _kind(stack)[0] not in ("queue", "event", "sleep") or not source.recurs(stack)
