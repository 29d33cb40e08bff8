"""Every use of torch by the probe. Nothing here imports it, or keeps a process group alive.

A torch call that releases the GIL aborts the process if it returns to a daemon thread during
exit. So such calls are made only under the probe's lock, for which the exit waits.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import json
import os
import re
import sys
from _thread import get_ident
from types import FrameType
from typing import Any, Callable, Iterable, Iterator

from . import frames as stacks
from .files import real_open
from .stacks import variables

NEWEST_TESTED = (2, 16)
# Backends with a recorder and dump function of their own. From 2.15 torch's hook records gloo.
_OWN_DUMPS = {
    "gloo": "_dump_fr_trace_json",
    "nccl": "_dump_nccl_trace_json",
    "xccl": "_dump_xccl_trace_json",
}
_NATIVE = "torch._C._distributed_c10d"
_LOG_ERRORS = 2
_LAUNCHERS = (b"torchrun", b"torch.distributed.run", b"torch.distributed.launch")
_C10D = "torch.distributed.distributed_c10d"
_OPTIMIZER_FILE = "optim/optimizer.py"
_C10D_FILE = "torch/distributed/distributed_c10d.py"
_SPAWN_FILE = "torch/multiprocessing/spawn.py"

StepHook = Callable[[Any, Any, Any], Any]  # the optimizer, and its step's args and kwargs


def _get(module: str, name: str) -> Any:
    """Returns an attribute of a module that may be absent or half imported."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def imported() -> bool:
    return "torch" in sys.modules


def is_fully_imported() -> bool:
    return not getattr(_get("torch", "__spec__"), "_initializing", True)


def is_torchrun() -> bool:
    with real_open("/proc/self/cmdline", "rb") as file:
        words = file.read(4096).split(b"\0")[1:]
    program = next((word for word in words if not word.startswith(b"-")), b"")
    return os.path.basename(program) in _LAUNCHERS


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _get("torch.version", "__version__") or "")[:2]))


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then compiles no frame of it, but can still trace it as part of a caller's."""
    native: Any = getattr(_get("torch._C", "_dynamo"), "eval_frame", None)
    if hasattr(native, "set_code_exec_strategy"):
        strategy = native._FrameExecStrategy(native._FrameAction.SKIP, native._FrameAction.DEFAULT)
        native.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(native, "skip_code"):
        native.skip_code(function.__code__)


class CompiledSteps:
    """A flag that compiled code sets. Dynamo would guard on a counter, and recompile every step."""

    taken = False


def untraced(hook: Callable[..., Any], compiled: CompiledSteps | None = None) -> Callable[..., Any]:
    """Returns a function that calls `hook`, unseen by dynamo.

    In compiled code it only sets `compiled`.
    """
    # Unlike torch.compiler.disable, this does not import dynamo until the first call. The lambda
    # is there because torch sets attributes on what it wraps, which a method refuses.
    disabled = _get("torch._compile", "_disable_dynamo")(lambda *arguments: hook(*arguments))
    native = getattr(_get("torch._C", "_dynamo"), "eval_frame", None)
    dynamo_is_on = getattr(native, "get_eval_frame_callback", lambda: True)
    compiler = sys.modules["torch"].compiler
    traceable = release() >= (2, 3)

    def call(*arguments: Any) -> Any:
        if traceable and compiler.is_dynamo_compiling():
            if compiled is not None:
                compiled.taken = True  # a call of `hook` would break the graph
            return None
        return hook(*arguments) if dynamo_is_on() is None else disabled(*arguments)

    hide_from_dynamo(call)
    return call


def can_hide() -> bool:
    """Says whether torch is imported far enough for `untraced`."""
    return bool(_get("torch._compile", "_disable_dynamo") and _get("torch", "compiler"))


def hook_optimizers(before: StepHook, after: StepHook, compiled: CompiledSteps) -> bool:
    """Call these around each optimizer step. False if torch is not yet that far imported."""
    register = _get("torch.optim.optimizer", "register_optimizer_step_post_hook")
    if not (register and can_hide()):
        return False
    hook_updates(before)
    register(untraced(after, compiled))
    _enable_old_recorder()
    return True


def hook_updates(hook: StepHook) -> None:
    """Call `hook` before each optimizer step that is not being compiled."""
    _get("torch.optim.optimizer", "register_optimizer_step_pre_hook")(untraced(hook))


def hook_scalers(hook: Callable[[Any], None]) -> bool:
    """Call `hook` as a GradScaler's update begins. False if torch has not defined that yet."""
    scaler = _get("torch.amp.grad_scaler", "GradScaler")
    if not (scaler and can_hide()):
        return False
    check = scaler._check_scale_growth_tracker
    note = untraced(hook)

    def check_with_hook(self: Any, funcname: str) -> Any:
        if funcname == "update":
            note(self)
        return check(self, funcname)

    hide_from_dynamo(check_with_hook)
    scaler._check_scale_growth_tracker = check_with_hook
    return True


def dynamo_callback() -> Callable[[], Any]:
    """Returns a native function, whose result is true inside a compiled region."""
    native = getattr(_get("torch._C", "_dynamo"), "eval_frame", None)
    return getattr(native, "get_eval_frame_callback", bool)


def is_inner_step(frame: FrameType) -> bool:
    """Says whether this hook is of a step that a subclass's or a wrapper's step has called."""
    codes = (each.f_code for each in itertools.islice(stacks.walk(frame), 20))
    steps = [c for c in codes if c.co_name == "wrapper" and c.co_filename.endswith(_OPTIMIZER_FILE)]
    return len(steps) > 1


def steps_of(optimizer: Any) -> int:
    """Returns the optimizer's own count of steps, which a checkpoint restores.

    It is 0 if the optimizer keeps no count on the CPU.
    """
    states = (each for each in optimizer.state.values() if isinstance(each, dict))
    count = next(states, {}).get("step", 0)
    on_cpu = getattr(count, "is_cpu", False) and count.numel() == 1
    return int(count) if on_cpu or isinstance(count, (int, float)) else 0


def graph_class(module: str, name: str) -> Any:
    return _get(module, name)


def hook_worlds(hook: Callable[[], None]) -> bool:
    """Call `hook` as init_process_group begins. False if torch is not yet that far imported."""
    if not _get(_C10D, "init_process_group"):
        return False
    module: Any = sys.modules[_C10D]
    check = module._check_valid_timeout  # init_process_group calls this early

    @functools.wraps(check)
    def check_with_hook(*args: Any, **kwargs: Any) -> Any:
        # The helper that makes the group calls it again, and that is the same world.
        if default_group() is None and sys._getframe(1).f_code.co_name == "init_process_group":
            hook()
        return check(*args, **kwargs)

    module._check_valid_timeout = check_with_hook
    return True


def _enable_old_recorder() -> None:
    """Before 2.8, torch knows only the variable's older name; later, it warns of that name."""
    if () < release() < (2, 8):
        size = os.environ.get("TORCH_FR_BUFFER_SIZE", "2000")
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", size)


def optimizer_devices(optimizer: Any) -> set[int]:
    devices = {p.device for group in optimizer.param_groups for p in group["params"]}
    return {device.index for device in devices if device.type == "cuda"}


def _world() -> Any:
    return _get(_C10D, "_world")


def default_group() -> Any:
    world = _world()
    return None if world is None else world.default_pg


def rank_and_size() -> tuple[int, int]:
    return _world().default_pg.rank(), _world().default_pg.size()


def groups() -> dict[str, tuple[list[int], bool]]:
    """Gives each group's members in order, by its name, and whether it is the default group."""
    world = _world()
    default = default_group()
    return {
        str(name): (list(world.pg_group_ranks.get(group, ())), group is default)
        for group, name in list(world.pg_names.items())
    }


def group_objects() -> dict[str, Any]:
    world = _world()
    return {str(name): group for group, name in list(world.pg_names.items())} if world else {}


def backends(group: Any) -> set[str]:
    """Names each backend as it names itself, since that is its recorder's key.

    A group that asks for "nccl" may get "nccl2".
    """
    served = [group._get_backend(device) for device in group._device_types]
    return {str(backend.name()) for backend in served} or {str(_world().pg_map[group][0])}


def group_store(group: Any) -> Any:
    return _world().pg_map.get(group, (None, None))[1]


def store_of(group: Any) -> str:
    """Returns the same text in every process that connects to the group's store."""
    store = group_store(group)
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):  # its host may be spelt differently on each node
        return f"port {store.port}"
    return os.path.realpath(store.path) if hasattr(store, "path") else ""


def is_foreign(group: Any) -> bool:
    """Returns True if the group's list of members does not have this process under its own rank."""
    group_ranks = _world().pg_group_ranks.get(group, {})
    return bool(group_ranks.get(default_group().rank()) != group.rank())


def is_hooked(recorder: str) -> bool:
    """Says whether torch's FlightRecorderHook writes this recorder, in place of the backend."""
    if recorder == "gloo":
        listed = _get(_C10D, "_FR_SELF_RECORDING_BACKENDS")
        return listed is not None and "gloo" not in listed
    return recorder not in _OWN_DUMPS


def has_recorder(group: Any, backend: str) -> bool:
    if backend in _OWN_DUMPS:
        return _get(_NATIVE, _OWN_DUMPS[backend]) is not None
    has_hook = "backend:" in (getattr(_get(_NATIVE, "_dump_fr_trace_json"), "__doc__", None) or "")
    return has_hook and group in getattr(_world(), "pg_flight_recorder_hooks", ())


def recorders() -> list[str]:
    """Returns the recorders to poll even if no group was seen, since a group can be short-lived."""
    return [name for name, dump in _OWN_DUMPS.items() if _get(_NATIVE, dump)]


def recording(recorder: str, entries: bool) -> dict[str, Any]:
    if recorder in _OWN_DUMPS:
        return dict(json.loads(_get(_NATIVE, _OWN_DUMPS[recorder])(entries, False)))
    return dict(json.loads(_get(_NATIVE, "_dump_fr_trace_json")(entries, False, backend=recorder)))


@contextlib.contextmanager
def _inductor_not_imported() -> Iterator[None]:
    """Keeps torch from importing its compiler for this thread, if the script has not done so.

    To describe a stack, torch asks for `torch._inductor`, which imports 800 modules on first use.
    """
    names = vars(sys.modules["torch"])
    lazy = names["__getattr__"]
    asker = get_ident()

    def without_inductor(name: str) -> Any:
        if name == "_inductor" and get_ident() == asker:
            raise AttributeError(name)
        return lazy(name)

    names["__getattr__"] = without_inductor
    try:
        yield
    finally:
        names["__getattr__"] = lazy


def recording_with_stacks(recorder: str) -> bytes:
    """Returns a pickled dump, since only those have the stacks."""
    with _inductor_not_imported():
        if recorder in _OWN_DUMPS:
            dump = _get(_NATIVE, _OWN_DUMPS[recorder].replace("_json", ""))
            return bytes(dump(True, True, False))
        return bytes(_get(_NATIVE, "_dump_fr_trace")(True, True, False, backend=recorder))


def shard_group(root: Any) -> Any:
    """Returns the group over which FSDP2 shards the model that has this root state."""
    for state in root._state_ctx.all_states:
        fields = vars(state)
        for each in filter(
            None, fields.get("_fsdp_param_groups", [fields.get("_fsdp_param_group")])
        ):
            return getattr(each.mesh_info, "shard_process_group", None)
    return None


def serve_recorders(path: str) -> bool:
    """Starts torch's worker server on a Unix socket. False if this torch has none."""
    server_class = _get(_NATIVE, "_WorkerServer")
    if server_class is None:
        return False
    library = ctypes.PyDLL("libc10.so", os.RTLD_NOLOAD)
    log_level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    before = log_level.value
    log_level.value = _LOG_ERRORS  # it warns that it is listening
    try:
        # Never freed: that would join its threads, which a forked child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(server_class(path)))
    finally:
        log_level.value = before
    return True


def is_work(value: object) -> bool:
    return issubclass(type(value), _get(_NATIVE, "Work") or ())


def _integer(*candidates: Any) -> int | None:
    for value in candidates:
        if isinstance(value, (int, str)) and str(value).isdecimal():
            return int(value)
    return None


def rank_in_frames(frames: Iterable[FrameType]) -> dict[str, int | None]:
    """Reads `rank`, `world` and `spawn_index` from the stack of a process with no group yet."""
    found: dict[str, int | None] = {}
    for frame in frames:
        code = frame.f_code
        if code.co_name == "init_process_group" and code.co_filename.endswith(_C10D_FILE):
            scope = variables.of(frame)
            found["rank"] = _integer(scope.get("rank"), os.environ.get("RANK"))
            found["world"] = _integer(scope.get("world_size"), os.environ.get("WORLD_SIZE"))
        elif code.co_name == "_wrap" and code.co_filename.endswith(_SPAWN_FILE):
            found["spawn_index"] = _integer(variables.of(frame).get("i"))
    return found


def init_scope(frames: Iterable[FrameType]) -> dict[str, Any] | None:
    """Returns the variables of init_process_group, if the stack is in it."""
    for frame in frames:
        code = frame.f_code
        if code.co_name == "init_process_group" and code.co_filename.endswith(_C10D_FILE):
            return variables.of(frame)
    return None


def store_address(store: Any) -> dict[str, Any]:
    """Returns the host and port, or the path, behind a store of one of torch's own classes."""
    while type(store) is _get(_NATIVE, "PrefixStore"):
        store = getattr(store, "underlying_store", None)
    if type(store) is _get(_NATIVE, "TCPStore"):
        return {"host": stacks.text(store.host), "port": store.port}
    path = getattr(store, "path", "") if type(store) is _get(_NATIVE, "FileStore") else ""
    return {"path": stacks.text(path, 1000)}


def _seconds(timeout: Any) -> float | None:
    return float(timeout.total_seconds()) if hasattr(timeout, "total_seconds") else None


def group_timeout(group: Any) -> float | None:
    """Returns the timeout of `group`, or else of the default group. Releases the GIL."""
    try:
        group = group or _world().default_pg
        return _seconds(group._get_backend(group._device_types[0]).options._timeout)
    except Exception:
        return None


def _transfer(name: str, scope: dict[str, Any]) -> dict[str, Any]:
    world = _world()
    group = scope.get("group") or world.default_pg
    members = list(world.pg_group_ranks[group])
    side = "dst" if name == "send" else "src"
    peer = _integer(scope.get(side))
    in_group = _integer(scope.get(f"group_{side}"))
    if peer is None and in_group is not None:
        peer = members[in_group]
    return {
        "name": name,
        "group": str(world.pg_names[group]),
        "members": members if peer is None else [peer],
        "tag": _integer(scope.get("tag")) or 0,
        "timeout_s": group_timeout(group),
    }


def blocking_call(frames: Iterable[FrameType]) -> dict[str, Any] | None:
    """Returns the send, recv or group creation that a stack is in, which gloo's recorder omits."""
    for frame in frames:
        name = frame.f_code.co_name
        if not frame.f_code.co_filename.endswith(_C10D_FILE):
            continue
        scope = variables.of(frame)
        if name in ("send", "recv"):
            return _transfer(name, scope)
        if name == "init_process_group":
            claim = rank_in_frames([frame])
            return {
                "name": name,
                "members": range(claim["world"] or 0),
                "rank": claim["rank"],
                "timeout_s": _seconds(scope.get("timeout")),
            }
        if name == "_new_group_with_tag" and "group_name" in scope:
            return {
                "name": "new_group",
                "group": str(scope["group_name"]),
                "members": [int(rank) for rank in scope["ranks"]],
                "timeout_s": _seconds(scope.get("timeout")),
            }
    return None


def destroys_world(frames: Iterable[FrameType]) -> bool | None:
    """Says whether a stack destroys the default group or another. Returns None for neither."""
    for frame in frames:
        code = frame.f_code
        if code.co_name == "destroy_process_group" and code.co_filename.endswith(_C10D_FILE):
            group = variables.of(frame).get("group")
            return group is None or default_group() is None or group is default_group()
    return None


def cuda_initialized() -> bool:
    return bool(_get("torch.cuda", "_initialized"))


def gpu_uuids(preferred: set[int]) -> list[str]:
    """Returns the GPUs that the script has opened. Creates no context."""
    has_context = _get("torch._C", "_cuda_hasPrimaryContext")
    properties = _get("torch.cuda", "_get_device_properties")
    opened = [i for i in range(_get("torch._C", "_cuda_getDeviceCount")()) if has_context(i)]
    return [str(properties(i).uuid) for i in sorted(preferred) or opened]


def versions() -> dict[str, str]:
    found = {
        "python": "{}.{}.{}".format(*sys.version_info),
        "torch": _get("torch.version", "__version__"),
        "cuda": _get("torch.version", "cuda"),
    }
    if cudnn := _get("torch._C", "_cudnn"):
        found["cudnn"] = ".".join(map(str, cudnn.getCompileVersion()))
    if nccl := _get("torch._C", "_nccl_version"):
        number = nccl()
        found["nccl"] = f"{number >> 32}.{number >> 16 & 0xFFFF}.{number & 0xFFFF}"
    if architectures := _get("torch._C", "_cuda_getArchFlags"):
        found["architectures"] = architectures()
    return {name: str(value) for name, value in found.items() if value}
