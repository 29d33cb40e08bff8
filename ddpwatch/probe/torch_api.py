"""Every use of torch by the probe. Nothing here imports it, or keeps a process group alive.

A torch call that releases the GIL aborts the process if it returns to a daemon thread during
exit, so the calls made on a moving rank all hold the GIL.
"""

from __future__ import annotations

import json
import os
import re
import sys
from types import FrameType
from typing import Any, Callable, Iterable

RECORDERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_LAUNCHERS = (b"torchrun", b"torch.distributed.run", b"torch.distributed.launch")
_C10D = "torch/distributed/distributed_c10d.py"


def _get(module: str, name: str) -> Any:
    """An attribute of a module that may be absent or half imported."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def imported() -> bool:
    return "torch" in sys.modules


def is_torchrun() -> bool:
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read(4096).split(b"\0")[1:]
    program = next((word for word in words if not word.startswith(b"-")), b"")
    return os.path.basename(program) in _LAUNCHERS


def hook_optimizers(hook: Callable[[Any], None]) -> bool:
    """Call `hook` after each optimizer step. False if torch is not yet that far imported."""
    register = _get("torch.optim.optimizer", "register_optimizer_step_post_hook")
    # Unlike torch.compiler.disable, this does not import dynamo until the first call.
    disable = register and _get("torch._compile", "_disable_dynamo")

    def post_hook(optimizer: Any, _args: object, _kwargs: object) -> None:
        hook(optimizer)  # torch sets attributes on what it wraps, which a method refuses

    if disable:
        register(disable(post_hook))
        _enable_old_recorder()
    return bool(disable)


def _enable_old_recorder() -> None:
    """Before 2.8, torch knows only the variable's older name; later, it warns of that name."""
    version = re.findall(r"\d+", _get("torch.version", "__version__") or "")[:2]
    if version and tuple(map(int, version)) < (2, 8):
        size = os.environ.get("TORCH_FR_BUFFER_SIZE", "2000")
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", size)


def optimizer_devices(optimizer: Any) -> set[int]:
    devices = {p.device for group in optimizer.param_groups for p in group["params"]}
    return {device.index for device in devices if device.type == "cuda"}


def _world() -> Any:
    return _get("torch.distributed.distributed_c10d", "_world")


def default_group_id() -> int | None:
    world = _world()
    return None if world is None or world.default_pg is None else id(world.default_pg)


def rank_and_size() -> tuple[int, int]:
    return _world().default_pg.rank(), _world().default_pg.size()


def groups() -> dict[str, tuple[list[int], bool]]:
    """By name: the members in group order, and whether it is the default group."""
    world, default = _world(), default_group_id()
    return {
        str(name): (list(world.pg_group_ranks.get(group, ())), id(group) == default)
        for group, name in list(world.pg_names.items())
    }


def recorders() -> list[str]:
    return [name for name, dump in RECORDERS.items() if _get("torch._C._distributed_c10d", dump)]


def recording(recorder: str, entries: bool) -> dict[str, Any]:
    dump = _get("torch._C._distributed_c10d", RECORDERS[recorder])
    return dict(json.loads(dump(entries, False)))


def _integer(*candidates: Any) -> int | None:
    for value in candidates:
        if isinstance(value, (int, str)) and str(value).isdecimal():
            return int(value)
    return None


def rank_in_frames(frames: Iterable[FrameType]) -> dict[str, int | None]:
    """What a process that has no group yet gives away: `rank`, `world` and `spawn_index`."""
    found: dict[str, int | None] = {}
    for frame in frames:
        code = frame.f_code
        if code.co_name == "init_process_group" and code.co_filename.endswith(_C10D):
            scope = frame.f_locals
            found["rank"] = _integer(scope.get("rank"), os.environ.get("RANK"))
            found["world"] = _integer(scope.get("world_size"), os.environ.get("WORLD_SIZE"))
        elif code.co_name == "_wrap" and code.co_filename.endswith(
            "torch/multiprocessing/spawn.py"
        ):
            found["spawn_index"] = _integer(frame.f_locals.get("i"))
    return found


def _seconds(timeout: Any) -> float | None:
    return float(timeout.total_seconds()) if hasattr(timeout, "total_seconds") else None


def group_timeout(group: Any) -> float | None:
    """Of `group` or the default group. It releases the GIL, so the rank must stand still."""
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
    peer, in_group = _integer(scope.get(side)), _integer(scope.get(f"group_{side}"))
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
    """The send, recv or group creation that a stack is in, which gloo's recorder omits."""
    for frame in frames:
        name = frame.f_code.co_name
        if not frame.f_code.co_filename.endswith(_C10D):
            continue
        if name in ("send", "recv"):
            return _transfer(name, frame.f_locals)
        if name == "init_process_group":
            size = rank_in_frames([frame])["world"] or 0
            return {
                "name": name,
                "members": range(size),
                "timeout_s": _seconds(frame.f_locals.get("timeout")),
            }
        if name == "_new_group_with_tag" and "group_name" in frame.f_locals:
            scope = frame.f_locals
            return {
                "name": "new_group",
                "group": str(scope["group_name"]),
                "members": [int(rank) for rank in scope["ranks"]],
                "timeout_s": _seconds(scope.get("timeout")),
            }
    return None


def cuda_initialized() -> bool:
    return bool(_get("torch.cuda", "_initialized"))


def gpu_uuids(preferred: set[int]) -> list[str]:
    """The GPUs that the script has opened. Creates no context."""
    if not cuda_initialized():
        return []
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
