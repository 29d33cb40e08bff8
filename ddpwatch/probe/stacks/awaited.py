"""What the training thread waits for, as far as its Python frames say.

The watchdog adds what the kernel knows. Nothing here runs the script's code, or touches a path.
"""

from __future__ import annotations

import ast
import io
import sys
from types import FrameType
from typing import Any, Callable, Dict, Optional

from .. import files, frames
from . import source, variables, workers
from .empty_loader import LOADER_FILE

MIN_STILL_S = 0.4
_Scope = Dict[str, Any]
_Found = Optional[Dict[str, Any]]
_READS = ("read", "readline", "readlines", "readinto", "write", "flush")
_SOCKET_CALLS = ("recv", "recv_into", "recvfrom", "send", "sendall", "read", "do_handshake")
_EXISTS = ("exists", "isfile", "isdir", "is_file", "is_dir")


def _words(value: object) -> str:
    return frames.text(value, 1000) if type(value) is str else ""


def _path(value: object) -> str:
    if type(value).__name__ == "PosixPath" and type(value).__module__.startswith("pathlib"):
        value = str(value)
    return _words(value)


def _address(value: object) -> str:
    if type(value) is tuple and len(value) > 1 and type(value[1]) is int:
        host = _words(value[0])
        return f"[{host}]:{value[1]}" if ":" in host else f"{host}:{value[1]}"
    return _words(value)


def descriptor(value: object) -> int:
    """Returns a socket's descriptor, and -1 for anything else."""
    native = getattr(sys.modules.get("_socket"), "socket", None)
    return int(native.fileno(value)) if native and issubclass(type(value), native) else -1


def _socket(kind: str, value: object) -> _Found:
    native = getattr(sys.modules.get("_socket"), "socket", None)
    if native is None or not issubclass(type(value), native):
        return None
    try:
        address = (native.getsockname if kind == "accept" else native.getpeername)(value)
    except OSError:
        address = ""
    return {"kind": kind, "name": _address(address), "descriptor": descriptor(value)}


def _named(kind: str, name: str) -> Callable[[_Scope], _Found]:
    return lambda scope: {"kind": kind, "name": _words(scope.get(name))}


def _plain(kind: str) -> Callable[[_Scope], _Found]:
    return lambda _: {"kind": kind}


def _field(scope: _Scope, *names: str) -> Any:
    value = scope.get("self")
    for name in names:
        value = frames.fields(value).get(name)
    return value


def _file_lock(scope: _Scope) -> _Found:
    paths = (scope.get("lock_filename"), _field(scope, "_context", "lock_file"))
    path = next(filter(None, map(_path, (*paths, _field(scope, "lock_file_path")))), "")
    return {"kind": "file lock", "name": path}


def _subprocess(scope: _Scope) -> _Found:
    pid = _field(scope, "pid")
    return {"kind": "child", "pids": [pid]} if type(pid) is int else None


def _connecting(scope: _Scope) -> _Found:
    return {"kind": "connect", "name": _address(scope.get("address"))}


def _future(scope: _Scope) -> _Found:
    return workers.executor(scope) or {"kind": "future"}


def _pipe(scope: _Scope) -> _Found:
    handle = _field(scope, "_handle")
    number = handle if type(handle) is int else -1
    return {"kind": "pipe", "pids": workers.children(), "descriptor": number}


def _thread(scope: _Scope) -> _Found:
    return {"kind": "thread", "name": _words(_field(scope, "_name"))}


# The end of a library's file name, its functions that wait, and what reads their variables.
_LIBRARY_CALLS: list[tuple[str, tuple[str, ...], Callable[[_Scope], _Found]]] = [
    ("/getpass.py", ("unix_getpass", "fallback_getpass"), _named("stdin", "prompt")),
    ("/click/termui.py", ("prompt", "confirm"), _named("stdin", "text")),
    ("/filelock/_api.py", ("acquire",), _file_lock),
    ("/filelock/_core/_acquire.py", ("_poll_until_acquired",), _file_lock),
    ("/torch/utils/file_baton.py", ("wait",), _file_lock),
    ("/socket.py", ("create_connection",), _connecting),
    ("/urllib3/util/connection.py", ("create_connection",), _connecting),
    ("/socket.py", ("accept",), lambda scope: _socket("accept", scope.get("self"))),
    ("/socket.py", ("readinto",), lambda scope: _socket("socket", _field(scope, "_sock"))),
    ("/ssl.py", _SOCKET_CALLS, lambda scope: _socket("socket", scope.get("self"))),
    ("/subprocess.py", ("wait", "communicate"), _subprocess),
    ("/multiprocessing/process.py", ("join",), workers.process),
    ("/multiprocessing/pool.py", ("get", "wait", "next", "join"), workers.pool),
    ("/concurrent/futures/_base.py", ("result", "wait", "as_completed"), _future),
    ("/concurrent/futures/process.py", ("shutdown",), workers.executor),
    ("/multiprocessing/connection.py", ("recv", "recv_bytes"), _pipe),
    ("/multiprocessing/queues.py", ("get",), workers.queue),
    ("/multiprocessing/queues.py", ("put", "join"), _plain("full queue")),
    ("/multiprocessing/synchronize.py", ("__enter__",), _plain("lock")),
    ("/multiprocessing/synchronize.py", ("wait",), _plain("event")),
    ("/queue.py", ("get",), _plain("queue")),
    ("/queue.py", ("put", "join"), _plain("full queue")),
    ("/threading.py", ("join",), _thread),
    ("/threading.py", ("acquire", "__enter__"), _plain("lock")),
    ("/threading.py", ("wait",), _plain("event")),
]


def _in_library(stack: list[FrameType]) -> _Found:
    """The outermost call says most: a pool's `get` waits on an event, and that on a lock."""
    found: _Found = None
    for frame in stack:
        code = frame.f_code
        if source.is_scripts(frame):
            break
        if code.co_name == "_get_data" and code.co_filename.endswith(LOADER_FILE):
            return workers.loader(stack)
        for file, functions, reader in _LIBRARY_CALLS:
            if code.co_name in functions and code.co_filename.endswith(file):
                scope = variables.of(frame)
                if waited := reader(scope):
                    found = {**waited, "id": id(scope.get("self"))}
    return found


def _prompt(frame: FrameType, node: Any) -> str:
    if isinstance(node, ast.JoinedStr):
        return "".join(_prompt(frame, part) or "…" for part in node.values)
    return _words(source.value_in(frame, node))


def _dotted(node: Any) -> str:
    if isinstance(node, ast.Attribute) and (outer := _dotted(node.value)):
        return f"{outer}.{node.attr}"
    return frames.text(node.id) if isinstance(node, ast.Name) else ""


def _subject(node: Any) -> Any:
    """Returns the object that a statement uses: `x` in `with x:`, `for _ in x:` and `x.get()`."""
    if isinstance(node, ast.With):
        return node.items[0].context_expr if len(node.items) == 1 else None
    if isinstance(node, ast.For):
        return node.iter
    return getattr(getattr(getattr(node, "value", None), "func", None), "value", None)


def _name_of(file: Any) -> str:
    """Each layer is checked, since the one below it may be of a class of the script's."""
    file = file.buffer if type(file) is io.TextIOWrapper else file
    file = file.raw if type(file) in (io.BufferedReader, io.BufferedWriter) else file
    return _path(file.name) if type(file) is io.FileIO else ""


def _in_builtin(frame: FrameType) -> _Found:
    """Describes a call of native code, which has no frame of its own."""
    node = source.syntax(frame)
    call: Any = getattr(node, "value", None)
    called = _dotted(call.func) if isinstance(call, ast.Call) else ""
    method = called.rpartition(".")[2]
    first = call.args[0] if called and call.args else None
    if called in ("input", "builtins.input"):
        return {"kind": "stdin", "name": _prompt(frame, first)}
    subject = _subject(node)
    name = _dotted(subject)
    value = source.value_in(frame, subject)
    if name.startswith("sys.stdin"):
        return {"kind": "stdin"}
    if type(value).__module__ == "_thread" or (
        method == "acquire" and type(value).__module__ == "multiprocessing.synchronize"
    ):
        return {"kind": "lock", "name": name, "id": id(value)}
    if type(value).__module__ == "_queue":
        return {"kind": "queue", "name": name, "id": id(value)}
    if method == "connect" and _socket("connect", value):
        return {"kind": "connect", "name": _address(source.value_in(frame, first))}
    if method in _SOCKET_CALLS and (found := _socket("socket", value)):
        return found
    if called in ("open", "os.open"):
        path = _path(source.value_in(frame, first))
    else:
        path = _name_of(value) if method in _READS else ""
    if path == "<stdin>":
        return {"kind": "stdin"}
    return {"kind": "file", "name": path} if path and not path.startswith("<") else None


def _polled_file(frame: FrameType) -> _Found:
    """Finds the path in `while not os.path.exists(path)`, or in `while not path.exists()`."""
    sleeps = "sleep(" in files.line(frame.f_code.co_filename, frame.f_lineno)
    for test in source.loop_conditions(frame)[:1] if sleeps else ():
        for node in ast.walk(test):
            negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
            call: Any = getattr(node, "operand", None) if negated else None
            if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in _EXISTS:
                named = call.args[0] if call.args else getattr(call.func, "value", None)
                if path := _path(source.value_in(frame, named)):
                    return {"kind": "new file", "name": path}
    return None


def read(stack: list[FrameType], still_s: float) -> _Found:
    """The result's `id`, if it has one, is that of the object on which the thread waits."""
    if not stack or "/torch/distributed/" in stack[0].f_code.co_filename:
        return None
    found = _in_library(stack)
    if found is None and source.is_scripts(stack[0]):
        found = _polled_file(stack[0])
    if found is None and still_s > MIN_STILL_S:
        found = _in_builtin(stack[0])
    if found and found["kind"] in ("lock", "event", "queue", "full queue") and "name" not in found:
        caller = next(filter(source.is_scripts, stack), None)
        found["name"] = _dotted(_subject(source.syntax(caller))) if caller else ""
    return found
