"""Starts the watcher, and then the probe. This runs in the script, so it imports little."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import threading
import warnings
from typing import Any

START_LIMIT_S = 30.0
# The first process exits at once, so that the watcher is no child for os.wait() to find. The
# script's sys.path comes last, since its folder may hide any module.
_BOOT = (
    "import os, sys; os.fork() and os._exit(0); sys.path[:] = [*filter(None, sys.path),"
    " *sys.argv[3:]]; from ddpwatch.report_only.run import main; main(*map(int, sys.argv[1:3]))"
)
_lock = threading.Lock()


class CannotWatch(Exception):
    """Its message names the cause."""


def once(probe_name: str) -> None:
    """Raises nothing of its own: what keeps it from working is a warning."""
    try:
        with _lock:
            if probe_name not in sys.modules:
                _start(probe_name)
    except Exception as error:
        message = f"ddpwatch.watch() is NOT watching: {error}"
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        except RuntimeWarning:  # warnings are errors here
            print(message, file=sys.stderr)


def _shows_own_stderr() -> bool:
    """Says whether the user sees a `sys.stderr` that is not the process's, as in a kernel."""
    try:
        return sys.stderr.fileno() != 2
    except (OSError, ValueError, AttributeError):
        return True


def _start(probe_name: str) -> None:
    if not sys.platform.startswith("linux"):
        raise CannotWatch("it reads /proc, so it works on Linux only")
    if not sys.executable or getattr(sys, "frozen", False):
        raise CannotWatch("this program has no Python executable in which to run the watcher")
    relayed = _shows_own_stderr()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        paths = [path for path in sys.path if isinstance(path, str)]
        subprocess.run(
            [sys.executable, "-c", _BOOT, str(os.getpid()), str(int(relayed)), *paths],
            stdin=subprocess.DEVNULL,
            stdout=theirs.fileno(),
            stderr=theirs.fileno() if relayed else None,
            start_new_session=True,  # out of reach of Ctrl+C, and of a kernel's interrupt
        )
        theirs.close()
        folder = _await_folder(ours)
        probe = _import_probe(probe_name, folder)
        # The recorder is off by default up to torch 2.10.
        if not os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE"):
            os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
        probe.start(os.path.join(folder, "beats"))
        # So that the Pythons which this process starts get a probe too.
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = f"{folder}{os.pathsep}{inherited}" if inherited else folder
        ours.sendall(b".")
        if relayed:
            ours.setblocking(True)
            probe.relay_to_stderr(ours.detach())


def _await_folder(watcher: socket.socket) -> str:
    """The watcher answers with one line of JSON, and then says nothing until it is told to."""
    watcher.settimeout(START_LIMIT_S)
    line = b""
    try:
        with watcher.makefile("rb") as lines:
            for line in lines:
                if line.startswith(b'{"folder":'):
                    answer = json.loads(line)
                    if answer["error"]:
                        raise CannotWatch(answer["error"])
                    return str(answer["folder"])
    except TimeoutError:
        raise CannotWatch(f"the watcher did not start in {START_LIMIT_S:g} s") from None
    raise CannotWatch(f"the watcher did not start. {line.decode(errors='replace')}".strip())


def _import_probe(name: str, folder: str) -> Any:
    """Returns the watcher's copy, as under the watchdog, but with no change to sys.path."""
    spec = importlib.util.spec_from_file_location(name, f"{folder}/{name}/__init__.py")
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
