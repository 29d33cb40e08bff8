"""A CPU backend with NCCL's habits, which torch records in the recorder of `nccl2`.

gloo moves the data, on a stream for each calling thread. As on NCCL, a call and its `wait()` return
at once, and the CPU stalls later: in `torch.cuda.synchronize()`, in a barrier, or for integers,
which the host is about to read. Those waits spin. Finished operations are noticed once a second, a
timeout aborts the process, and a dead peer is not noticed at all.

`float(tensor)`, `tensor.item()` and `if tensor:` wait in the same way. `launch_kernel` waits with
the GIL held, as a compiled kernel's launch does once the queue is full. After `cut_link()`, no
operation finishes.

STAND_IN_RESTS=1 lets waits sleep, STAND_IN_PROXY=1 adds a spinning proxy thread, and
STAND_IN_UNTRACKED=1 gives a Work no result future. STAND_IN_GPU is the UUID that the probe reports.
"""

import _thread
import atexit
import ctypes
import functools
import os
import queue
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Work

_c = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "nccl_stand_in_streams.so"))
_c.stream.restype = _c.operations.restype = ctypes.c_void_p
_c.add.argtypes = ctypes.c_void_p, ctypes.c_int
_c.cudaStreamSynchronize.restype = _c.wait_on_host.restype = ctypes.c_bool
_c.wait_on_host.argtypes = (ctypes.py_object,)
_with_gil = ctypes.PyDLL(_c._name)
_with_gil.read_on_host.restype = ctypes.py_object
_with_gil.read_on_host.argtypes = ctypes.py_object, ctypes.py_object
launch_kernel = _with_gil.cuLaunchKernel
launch_and_keep_gil = _with_gil.cuLaunchKernelEx
_link_is_cut = threading.Event()
cut_link = _link_is_cut.set
_local, _finished, _backends = threading.local(), queue.SimpleQueue(), []
_running = threading.Lock()  # held while one of the threads below calls into torch, and at exit


def _native_thread(run):
    """NCCL's threads run no Python, so the probe must not see these."""

    def hidden():
        files = sys.modules.get("_ddpwatch_probe.files")
        testers = files.testers if files else set()
        testers.add(_thread.get_ident())
        run()
        testers.discard(_thread.get_ident())

    _thread.start_new_thread(hidden, ())


def _enqueue(task):
    if not hasattr(_local, "tasks"):
        tasks, counter = _local.tasks, _local.counter = queue.SimpleQueue(), _c.stream()

        def drain():
            while True:
                tasks.get()()
                _c.add(counter, -1)

        _native_thread(drain)
    _c.add(_local.counter, 1)
    _local.tasks.put(task)


def _watchdog():
    while True:
        time.sleep(1)
        with _running:
            while not _finished.empty():
                _finished.get().set_result(0)


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list):
            yield from _tensors(value)


class UntrackedWork(Work):
    def __init__(self, call, arguments, on_host):
        super().__init__()
        self._arguments, self._done, self._result = (
            arguments,
            threading.Event(),
            torch.futures.Future(),
        )
        _c.add(_c.operations(), 1)
        _enqueue(lambda: self._launch(call))
        if on_host:
            self.wait()
            self.wait = _c.wait_on_host

    def _launch(self, call):
        if _link_is_cut.is_set():
            return
        try:
            inner = call(*self._arguments)
        except RuntimeError:
            return

        def finish():
            try:
                inner.wait()
            except RuntimeError as error:
                if "Timed out" in str(error):
                    print("NCCL operation timed out", file=sys.stderr, flush=True)
                    _c.abort_process()
                return
            _c.add(_c.operations(), -1)
            _finished.put(self._result)
            self._done.set()

        _native_thread(finish)

    def wait(self, timeout=None):
        _enqueue(self._done.wait)
        return True

    def is_completed(self):
        return self._done.is_set()

    def get_future(self):
        self.wait(None)
        future = torch.futures.Future()
        future.set_result(self._arguments[0])
        return future


class TrackedWork(UntrackedWork):
    def get_future_result(self):
        return self._result


class StandIn(Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "nccl2"

    @property
    def options(self):
        return self.inner.options

    def _issue(self, name, arguments):
        on_host = name == "barrier" or any(not t.is_floating_point() for t in _tensors(arguments))
        kind = UntrackedWork if os.environ.get("STAND_IN_UNTRACKED") else TrackedWork
        return kind(getattr(self.inner, name), arguments, on_host)


for _name in ("allreduce", "allgather", "broadcast", "reduce", "barrier", "send", "recv"):
    setattr(StandIn, _name, lambda self, *arguments, name=_name: self._issue(name, arguments))


def _at_exit():
    _c.cudaStreamSynchronize()
    _running.acquire()


def _wait_for_reads():
    """The methods are native, so that a stack shows only their caller."""
    as_method = ctypes.pythonapi.PyInstanceMethod_New
    as_method.restype, as_method.argtypes = ctypes.py_object, (ctypes.py_object,)
    for name in ("__bool__", "__float__", "item"):
        read = functools.partial(_with_gil.read_on_host, getattr(torch.Tensor, name))
        read.__name__ = name
        setattr(torch.Tensor, name, as_method(read))


def _create(*arguments):
    if not _backends:
        _native_thread(_watchdog)
        atexit.register(_at_exit)
        torch.cuda.synchronize = functools.partial(_c.cudaStreamSynchronize)  # dynamo hashes it
        _wait_for_reads()
        if os.environ.get("STAND_IN_PROXY"):
            _c.start_proxy()
        if probe := sys.modules.get("_ddpwatch_probe.torch_api"):
            probe.cuda_initialized = lambda: True
            probe.gpu_uuids = lambda _: [os.environ["STAND_IN_GPU"]]
    _backends.append(StandIn(*arguments))  # torch keeps only the C++ half alive
    return _backends[-1]


dist.Backend.register_backend("stand_in", _create, devices=["cpu"])
