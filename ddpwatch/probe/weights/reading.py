"""Reads a few elements of tensors, with the ordinary calls of a logger, on any device."""

from __future__ import annotations

import collections
import contextlib
import sys
from typing import Any, Iterator, NamedTuple, Sequence

_DTYPES = ("torch.float32", "torch.bfloat16", "torch.float16", "torch.float64")
_GPUS = ("cuda", "xpu")  # a read on a lazy device, such as XLA, would cut its graph


class Window(NamedTuple):
    """A run of one parameter's elements."""

    parameter: int  # its index in the optimizer
    start: int
    length: int
    dtype: str
    trained: bool


def local(parameter: Any) -> Any:
    """This rank's shard of a DTensor; any other tensor is itself."""
    return getattr(parameter, "_local_tensor", parameter)


def is_allowed(tensor: Any, gpus: bool) -> bool:
    """Says whether its device may be read.

    A script can ask torch to complain of each wait for a GPU.
    """
    if tensor.device.type not in _GPUS:
        return bool(tensor.is_cpu)
    cuda = sys.modules["torch"].cuda
    is_barred = tensor.is_cuda and (
        cuda.get_sync_debug_mode() or cuda.is_current_stream_capturing()
    )
    return gpus and not is_barred


def is_observed() -> bool:
    """Says whether a profiler or a dispatch mode of the script's would record our operations."""
    native = sys.modules["torch"]._C
    return bool(native._autograd._profiler_enabled() or native._len_torch_dispatch_stack())


def is_idle(tensor: Any) -> bool:
    """Says whether a read would return at once, since its device has no work queued."""
    if tensor.is_cpu:
        return True
    device_module = getattr(sys.modules["torch"], tensor.device.type)
    return bool(device_module.current_stream(tensor.device).query())


def is_dense(tensor: Any) -> bool:
    """Says whether its elements are real floating-point numbers, all allocated, with no gaps."""
    torch = sys.modules["torch"]
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not plain or str(tensor.dtype) not in _DTYPES or tensor.layout is not torch.strided:
        return False
    try:
        end = (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
        dense = tensor.is_contiguous() or any(
            tensor.is_contiguous(memory_format=each)
            for each in (torch.channels_last, torch.channels_last_3d)
        )
        return bool(dense and tensor.numel() and end <= tensor.untyped_storage().nbytes())
    except (RuntimeError, ValueError):  # a lazy module's parameter, before its first forward pass
        return False


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Keeps our operations from autograd, and from the code of tensor subclasses and modes."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def part(tensor: Any, start: int, count: int) -> Any:
    """Returns a view of a dense tensor's elements, in the order in which they are stored."""
    return tensor.as_strided((count,), (1,), tensor.storage_offset() + start)


def read(pieces: Sequence[tuple[Any, int, int]]) -> list[list[float]]:
    """Each piece is a dense tensor, its first element and their number."""
    alike: dict[object, list[int]] = collections.defaultdict(list)
    found: list[list[float]] = [[] for _ in pieces]
    with unseen():
        for index, (tensor, _, _) in enumerate(pieces):
            alike[tensor.device, tensor.dtype].append(index)
        for indices in alike.values():  # one copy, and so one wait, for each device and dtype
            values = sys.modules["torch"].cat([part(*pieces[index]) for index in indices]).tolist()
            end = 0
            for index in indices:
                start = end
                end = end + pieces[index][2]
                found[index] = values[start:end]
    return found
