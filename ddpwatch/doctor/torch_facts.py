"""What the torch build is, and which GPUs it can use.

Run as a module, since a bad driver can block for ever. It prints the facts twice, before and after
it calls the driver, so that the caller can tell a slow import from a driver that does not answer.
It opens no CUDA context, which would take memory from a job on the same GPU.
"""

import ctypes
import warnings
from dataclasses import dataclass, replace
from typing import Any

from ddpwatch.model import GpuSample, encode
from ddpwatch.probe.torch_api import recorders


@dataclass(frozen=True)
class TorchFacts:
    version: str
    distributed: bool = True
    recorders: tuple[str, ...] = ()  # the backends that have a Flight Recorder
    nccl: bool = False
    cuda: str | None = None  # of the build
    architectures: str = ""

    # From the driver
    complete: bool = False
    driver_cuda: tuple[int, int] | None = None  # the newest CUDA that it runs
    gpus: tuple[GpuSample, ...] = ()  # numbered as CUDA numbers them
    cuda_error: str | None = None
    cudnn: str | None = None
    cudnn_error: str | None = None


def _build(torch: Any) -> TorchFacts:
    distributed = torch.distributed.is_available()
    return TorchFacts(
        version=str(torch.__version__),
        distributed=distributed,
        recorders=tuple(recorders()),
        nccl=distributed and torch.distributed.is_nccl_available(),
        cuda=torch.version.cuda,
        # torch.cuda.get_arch_list() is empty exactly when CUDA does not start.
        architectures=getattr(torch._C, "_cuda_getArchFlags", str)() or "",
    )


def _driver_cuda() -> tuple[int, int] | None:
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        return None
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _gpu(torch: Any, index: int) -> GpuSample:
    found = torch.cuda.get_device_properties(index)
    return GpuSample(index, name=found.name, capability=(found.major, found.minor))


def _with_cuda(torch: Any, facts: TorchFacts) -> TorchFacts:
    facts = replace(facts, driver_cuda=_driver_cuda())
    try:
        torch.cuda.init()  # unlike is_available(), it says why not
        gpus = tuple(_gpu(torch, index) for index in range(torch.cuda.device_count()))
    except Exception as error:
        return replace(facts, cuda_error=str(error))
    facts = replace(facts, gpus=gpus)
    try:
        number = torch.backends.cudnn.version()  # raises if the loaded library does not fit
    except Exception as error:
        return replace(facts, cudnn_error=str(error))
    if not number:
        return facts
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return replace(facts, cudnn=f"{major}.{rest // 100}.{rest % 100}")


def main() -> None:
    warnings.simplefilter("ignore")
    import torch  # here, so that doctor can import TorchFacts without it

    facts = _build(torch)
    print(encode(facts).decode(), flush=True)
    if facts.cuda:
        facts = _with_cuda(torch, facts)
    print(encode(replace(facts, complete=True)).decode(), flush=True)


if __name__ == "__main__":
    main()
