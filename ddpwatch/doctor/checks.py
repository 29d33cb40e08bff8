"""Doctor's findings, and how it judges torch and the GPUs. Nothing here does I/O."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ddpwatch.diagnose.errors import unsupported_gpu
from ddpwatch.diagnose.gpu_health import damage_of, is_hot, name_throttle
from ddpwatch.doctor.torch_facts import TorchFacts
from ddpwatch.model import GpuSample, StrEnum, Throttle
from ddpwatch.text import count, shorten

COOLING_ADVICE = "Check the fans, the dust and the airflow, or lower the power with nvidia-smi -pl."
REPAIR_ADVICE = "Reset the GPU (nvidia-smi -r) or reboot; if the fault returns, have it replaced."
_OTHER_BUILD = "Choose a build at pytorch.org/get-started"


class CheckStatus(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"  # it does not apply to this machine
    WARNING = "warning"  # training works, but slower or with less evidence
    PROBLEM = "problem"


@dataclass(frozen=True)
class Check:
    name: str
    status: CheckStatus
    detail: str
    advice: str = ""


def _first_line(message: str) -> str:
    return shorten(message.strip().partition("\n")[0], 300)


def _flight_recorder(facts: TorchFacts) -> Check:
    name = "Flight Recorder"
    if not facts.distributed:
        return Check(
            name,
            CheckStatus.WARNING,
            "this torch was built without torch.distributed",
            "Only single processes can be watched, with `ddpwatch run`.",
        )
    backends = ("gloo", "nccl") if facts.nccl else ("gloo",)
    if missing := [backend for backend in backends if backend not in facts.recorders]:
        return Check(
            name,
            CheckStatus.WARNING,
            f"torch {facts.version} does not show collectives on {' or '.join(missing)}",
            "Hangs are still caught, but mismatches are not proved. Upgrade to torch 2.8 or later.",
        )
    return Check(name, CheckStatus.OK, f"shows collectives on {' and '.join(backends)}")


def _cuda(facts: TorchFacts, present: int) -> Check:
    if not facts.cuda:
        if not present:
            return Check("CUDA", CheckStatus.SKIPPED, "no NVIDIA GPU, and this torch has no CUDA")
        detail = f"this torch was built without CUDA, so {count(present, 'GPU')} will go unused"
        return Check("CUDA", CheckStatus.WARNING, detail, f"{_OTHER_BUILD} that has CUDA.")
    if not facts.complete:
        detail = "torch crashed or never returned when it started CUDA"
        return Check(
            "CUDA", CheckStatus.PROBLEM, detail, "See whether nvidia-smi answers; then reboot."
        )
    detail = f"torch was built for {facts.cuda}"
    if facts.driver_cuda:
        detail += ", and the driver is for {}.{}".format(*facts.driver_cuda)
    if facts.gpus:
        return Check(
            "CUDA", CheckStatus.OK, f"{detail}; torch sees {count(len(facts.gpus), 'GPU')}"
        )
    if not present:
        return Check("CUDA", CheckStatus.SKIPPED, f"no GPU; {detail}")
    # A driver runs every minor version of its own major one.
    if facts.driver_cuda and facts.driver_cuda[0] < int(facts.cuda.partition(".")[0]):
        advice = f"{_OTHER_BUILD} for CUDA {facts.driver_cuda[0]}, or upgrade the driver."
        return Check("CUDA", CheckStatus.PROBLEM, f"the driver is too old: {detail}", advice)
    return Check(
        "CUDA",
        CheckStatus.PROBLEM,
        f"torch can use no GPU: {_first_line(facts.cuda_error or 'it found none')}",
        "Check CUDA_VISIBLE_DEVICES. A container needs `compute` in NVIDIA_DRIVER_CAPABILITIES.",
    )


def _cudnn(facts: TorchFacts) -> Check:
    if facts.cudnn_error:
        advice = "Take the other cuDNN out of LD_LIBRARY_PATH, so that torch loads its own."
        return Check("cuDNN", CheckStatus.PROBLEM, _first_line(facts.cudnn_error), advice)
    if facts.cudnn:
        return Check("cuDNN", CheckStatus.OK, f"{facts.cudnn}, which fits this torch")
    detail = "this torch has none, so convolutions and RNNs are slow"
    return Check("cuDNN", CheckStatus.WARNING, detail, f"{_OTHER_BUILD}; those include it.")


def _architectures(facts: TorchFacts) -> Iterator[Check]:
    portable = [int(number) for number in re.findall(r"compute_(\d+)\b", facts.architectures)]
    unfit = {why: gpu for gpu in facts.gpus if (why := unsupported_gpu(gpu, facts.architectures))}
    for why, gpu in unfit.items():
        # The driver compiles PTX for any later GPU, which is slow to start but works.
        compiles = gpu.capability and any(divmod(n, 10) <= gpu.capability for n in portable)
        status = CheckStatus.WARNING if compiles else CheckStatus.PROBLEM
        yield Check("architecture", status, why, f"{_OTHER_BUILD} that supports this GPU.")
    if not unfit:
        names = ", ".join(sorted({gpu.name or "this GPU" for gpu in facts.gpus}))
        yield Check("architecture", CheckStatus.OK, f"torch has kernels for {names}")


def judge_torch(facts: TorchFacts, present: int) -> Iterator[Check]:
    """`present` is the number of GPUs that NVML shows."""
    yield Check("torch", CheckStatus.OK, facts.version)
    yield _flight_recorder(facts)
    yield _cuda(facts, present)
    if facts.gpus:
        yield _cudnn(facts)
        yield from _architectures(facts)


def judge_gpu(gpu: GpuSample) -> Check:
    name = f"GPU {gpu.index}"
    if gpu.unresponsive:
        return Check(name, CheckStatus.PROBLEM, "the driver does not answer for it", REPAIR_ADVICE)
    if damage := damage_of(gpu):
        return Check(name, CheckStatus.PROBLEM, damage, REPAIR_ADVICE)
    detail = gpu.name or "of unknown model"
    if gpu.temperature_c is not None:
        detail += f", {gpu.temperature_c} °C"
        detail += f" (slows at {gpu.slowdown_c} °C)" if gpu.slowdown_c else ""
    if gpu.memory_temperature_c:
        detail += f", memory {gpu.memory_temperature_c} °C"
    if gpu.throttled:
        detail += f", throttled ({name_throttle(gpu)})"
    if is_hot(gpu):
        status = CheckStatus.PROBLEM if gpu.throttled else CheckStatus.WARNING
        return Check(name, status, f"{detail}: too hot", COOLING_ADVICE)
    if gpu.throttled:
        thermal = Throttle.THERMAL in (gpu.throttle or ())
        return Check(
            name, CheckStatus.WARNING, detail, COOLING_ADVICE if thermal else "Check its power."
        )
    if gpu.ecc_uncorrected or gpu.remap_pending:
        return Check(
            name, CheckStatus.WARNING, f"{detail}: it has had memory errors", REPAIR_ADVICE
        )
    return Check(name, CheckStatus.OK, detail)


def has_problem(checks: Sequence[Check]) -> bool:
    return any(check.status is CheckStatus.PROBLEM for check in checks)
