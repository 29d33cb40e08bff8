"""Starts a Python as a fork of a server that has imported torch, which saves seconds each time.

The fork has the command line, environment, descriptors and signal handlers that a new Python would
have, and it runs `sitecustomize`. If it is a launcher, the scripts that it starts are forks too.
Only its imports differ, so a test of imports or of Python's own exit must start cold.
A forked watchdog also draws its pages in a thread, unless the test is marked `page_process`.
"""

import _thread
import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import queue
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

from tests.support.quiet_fork import quiet_fork

ROOT = Path(__file__).parents[2]
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "DO_NOT_TRACK": "1",
    "WANDB_ERROR_REPORTING": "false",
}
MODULES = ("numpy.random", "torch.distributed.fsdp", "torch.distributed.run", "structlog")
COMMANDS = ("ddpwatch.cli", *(f"ddpwatch.commands.{n}" for n in ("run", "sidecar", "torchrun")))
LAUNCHERS = ("ddpwatch", "torch.distributed.run")
PAGE_PROCESS = "TEST_PAGE_PROCESS"
_READ_AT_START = ("LD_PRELOAD", "PYTHONHOME", "OMP_NUM_THREADS", "TORCH_DISTRIBUTED_DEBUG")
_POPEN = subprocess.Popen._execute_child
_KEPT = []
_BASE_PATH = []  # the server's sys.path, without its first entry

# This is the outermost frame of a fork, and it has the name of the one that `python -m` has.
_MAIN = """
def main(prepare):
    if (program := prepare()) is None:
        return
    code = 0
    try:
        program()
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException as error:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
        sys.excepthook(*sys.exc_info())
        code = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if not isinstance(code, int):
        code = print(code, file=sys.stderr) or 1
    with contextlib.suppress(KeyboardInterrupt):
        threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if code == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL), signal.raise_signal(signal.SIGINT)
    os._exit(code & 0xFF)
"""
_frozen = {m.__name__: m for m in (atexit, contextlib, os, signal, sys, threading)}
exec(compile(_MAIN, "<frozen runpy>", "exec"), _frozen)


def warm_up(*modules):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", **QUIET)
    import torch

    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()  # which imports dynamo
    for name in modules:
        __import__(name)
    gc.freeze()


def prepare_server(modules):
    _BASE_PATH[:] = sys.path[1:]
    from ddpwatch.page import TEMPLATES

    for name in TEMPLATES.list_templates():
        TEMPLATES.get_template(name)
    warm_up(*MODULES, *COMMANDS, *modules)


def reseed():
    """A new process would not share its generators with any other."""
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    random.seed()


def _program_of(words):
    return [word for word in words[1:2] if word != "-u"] + words[2:]


def can_fork(words, env):
    program = _program_of(words)
    is_python = words[0] == sys.executable and program and program[0].endswith((".py", "-m"))
    is_python = is_python and "--warm-restart" not in words  # a standby is all about imports
    started_with = {"OMP_NUM_THREADS": "1"}
    return bool(is_python) and all(env.get(n) == started_with.get(n) for n in _READ_AT_START)


def _show_in_proc(words, env):
    """Overwrites the memory that /proc/PID/cmdline and /proc/PID/environ show."""
    bounds = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:49]
    texts = words, [f"{name}={value}" for name, value in env.items()]
    for strings, start, end in zip(texts, bounds[::2], bounds[1::2], strict=True):
        size = int(end) - int(start)
        data = os.fsencode("\0".join(strings))[: size - 1]
        ctypes.memmove(int(start), data.ljust(size, b"\0"), size)


def _reset(words, env, descriptors):
    """Leaves of the parent only what an exec would leave, and the imported modules."""
    gc.freeze()  # a collected file of the parent's would close a descriptor of ours
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for standard, given in enumerate(descriptors):
        if given >= 0:
            os.dup2(given, standard)
    # An object of the parent's may yet close its descriptor, so that number is not set free.
    inherited = [number for number in map(int, os.listdir("/proc/self/fd")) if number > 2]
    nowhere = os.open(os.devnull, os.O_RDONLY)
    for number in set(inherited) - {nowhere}:
        os.dup2(nowhere, number, inheritable=False)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True)
    ctypes.CDLL(None).clearenv()
    os.environ.clear()
    _show_in_proc(words, env)
    os.environ.update(env)
    atexit._clear()
    atexit.register(sys.modules["multiprocessing.util"]._exit_function)
    tempfile.tempdir = None
    reseed()
    afresh = ["__main__", "sitecustomize", "tests"]
    if _program_of(words)[:2] == ["-m", "ddpwatch"] and env.get("PYTHONPATH") in (None, str(ROOT)):
        model = sys.modules["ddpwatch.model"]
        model.HELPER_ENVIRONMENT[model.HELPER_VARIABLE] = os.urandom(8).hex()  # each has its own
    else:
        afresh.append("ddpwatch")
    _KEPT.extend(sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in afresh)
    sys.modules["__main__"] = types.ModuleType("__main__")
    added = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [*map(os.path.abspath, added), *_BASE_PATH]
    importlib.invalidate_caches()


def _load(words):
    """Returns a call that runs the program, and that adds no frame of this file to its stack."""
    subprocess.Popen._execute_child = _POPEN
    with contextlib.suppress(ModuleNotFoundError):
        import sitecustomize  # noqa: F401
    program = _program_of(words)
    sys.orig_argv = list(words)
    # A probe would take the forks of a launcher for its own children.
    is_launcher = program[0] == "-m" and program[1] in LAUNCHERS
    if is_launcher and "_ddpwatch_probe" not in sys.modules:
        subprocess.Popen._execute_child = _execute_child
    if program[0] == "-m":
        sys.argv = ["-m", *program[2:]]
        sys.path.insert(0, os.getcwd())
        return functools.partial(runpy._run_module_as_main, program[1])
    path, scope = os.path.abspath(program[0]), vars(sys.modules["__main__"])
    sys.argv, scope["__file__"] = program, path
    sys.path.insert(0, os.path.dirname(path))
    try:
        return functools.partial(exec, compile(Path(path).read_bytes(), path, "exec"), scope)
    except (SyntaxError, OSError):
        os.execv(words[0], words)


def fork(words, env, descriptors, folder, is_session, prelude=""):
    """Forks from a new thread, so that the child's stack has none of the caller's frames."""
    answer = queue.SimpleQueue()

    def prepare():
        if pid := quiet_fork():
            return answer.put(pid)
        if is_session:
            os.setsid()
        os.chdir(folder or ".")
        _reset(words, env, descriptors)
        exec(prelude, {})
        return _load(words)

    _thread.start_new_thread(_frozen["main"], (prepare,))
    return answer.get()


def _has_drawn_page(words, env):
    """Does the work of the process that `words` would start, with templates that are compiled."""
    page = sys.modules.get("ddpwatch.page")
    if page and words[1:2] == ["-c"] and page.__name__ in words[2] and PAGE_PROCESS not in env:
        with contextlib.suppress(Exception, SystemExit):  # the real process then reports it
            page.main(words[3])
            return True
    return False


def _execute_child(self, args, *others):
    """Takes the place of the method of `Popen`, for a script that is none of ddpwatch's own."""
    names = _POPEN.__code__.co_varnames[2:]
    given = types.SimpleNamespace(**dict(zip(names, others, strict=False)))
    words = [args] if isinstance(args, str) else list(map(os.fspath, args))
    env = dict(os.environ if given.env is None else given.env)
    if _has_drawn_page(words, env):
        return _POPEN(self, ["true"], *others)
    if not can_fork(words, env) or _program_of(words)[0] == "-m" or given.preexec_fn:
        return _POPEN(self, args, *others)
    descriptors = given.p2cread, given.c2pwrite, given.errwrite
    self.pid = fork(words, env, descriptors, given.cwd, given.start_new_session)
    self._child_created = True
    pipes = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
    return self._close_pipe_fds(*(getattr(given, name) for name in pipes))
