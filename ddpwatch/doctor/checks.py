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


def ok(name: str, detail: str) -> Check:
    return Check(name, CheckStatus.OK, detail)


def skipped(name: str, detail: str) -> Check:
    return Check(name, CheckStatus.SKIPPED, detail)


def warning(name: str, detail: str, advice: str) -> Check:
    return Check(name, CheckStatus.WARNING, detail, advice)


def problem(name: str, detail: str, advice: str = "") -> Check:
    return Check(name, CheckStatus.PROBLEM, detail, advice)


def _first_line(message: str) -> str:
    return shorten(message.strip().partition("\n")[0], 300)


def _flight_recorder(facts: TorchFacts) -> Check:
    name = "Flight Recorder"
    if not facts.distributed:
        advice = "Only single processes can be watched, with `ddpwatch run`."
        return warning(name, "this torch was built without torch.distributed", advice)
    backends = ("gloo", "nccl") if facts.nccl else ("gloo",)
    if missing := [backend for backend in backends if backend not in facts.recorders]:
        detail = f"torch {facts.version} does not show collectives on {' or '.join(missing)}"
        advice = "Hangs are still caught, but mismatches are not proved."
        return warning(name, detail, f"{advice} Upgrade to torch 2.8 or later.")
    return ok(name, f"shows collectives on {' and '.join(backends)}")


def _cuda(facts: TorchFacts, nvml_gpus: int) -> Check:
    if not facts.cuda:
        if not nvml_gpus:
            return skipped("CUDA", "no NVIDIA GPU, and this torch has no CUDA")
        detail = f"this torch was built without CUDA, so {count(nvml_gpus, 'GPU')} will go unused"
        return warning("CUDA", detail, f"{_OTHER_BUILD} that has CUDA.")
    if not facts.complete:
        detail = "torch crashed or never returned when it started CUDA"
        return problem("CUDA", detail, "See whether nvidia-smi answers; then reboot.")
    detail = f"torch was built for {facts.cuda}"
    if facts.driver_cuda:
        detail += ", and the driver is for {}.{}".format(*facts.driver_cuda)
    if facts.gpus:
        return ok("CUDA", f"{detail}; torch sees {count(len(facts.gpus), 'GPU')}")
    if not nvml_gpus:
        return skipped("CUDA", f"no GPU; {detail}")
    # A driver runs every minor version of its own major one.
    if facts.driver_cuda and facts.driver_cuda[0] < int(facts.cuda.partition(".")[0]):
        advice = f"{_OTHER_BUILD} for CUDA {facts.driver_cuda[0]}, or upgrade the driver."
        return problem("CUDA", f"the driver is too old: {detail}", advice)
    return problem(
        "CUDA",
        f"torch can use no GPU: {_first_line(facts.cuda_error or 'it found none')}",
        "Check CUDA_VISIBLE_DEVICES. A container needs `compute` in NVIDIA_DRIVER_CAPABILITIES.",
    )


def _cudnn(facts: TorchFacts) -> Check:
    if facts.cudnn_error:
        advice = "Take the other cuDNN out of LD_LIBRARY_PATH, so that torch loads its own."
        return problem("cuDNN", _first_line(facts.cudnn_error), advice)
    if facts.cudnn:
        return ok("cuDNN", f"{facts.cudnn}, which fits this torch")
    detail = "this torch has no cuDNN, so convolutions and RNNs are slow"
    return warning("cuDNN", detail, f"{_OTHER_BUILD}; those include it.")


def _architectures(facts: TorchFacts) -> Iterator[Check]:
    ptx_versions = [int(number) for number in re.findall(r"compute_(\d+)\b", facts.architectures)]
    built_for = facts.architectures
    unsupported = {why: gpu for gpu in facts.gpus if (why := unsupported_gpu(gpu, built_for))}
    for why, gpu in unsupported.items():
        # The driver compiles PTX for any later GPU, which is slow to start but works.
        compiles = gpu.capability and any(divmod(n, 10) <= gpu.capability for n in ptx_versions)
        status = CheckStatus.WARNING if compiles else CheckStatus.PROBLEM
        yield Check("architecture", status, why, f"{_OTHER_BUILD} that supports this GPU.")
    if not unsupported:
        names = ", ".join(sorted({gpu.name or "this GPU" for gpu in facts.gpus}))
        yield ok("architecture", f"torch has kernels for {names}")


def judge_torch(facts: TorchFacts, nvml_gpus: int) -> Iterator[Check]:
    yield ok("torch", facts.version)
    yield _flight_recorder(facts)
    yield _cuda(facts, nvml_gpus)
    if facts.gpus:
        yield _cudnn(facts)
        yield from _architectures(facts)


def judge_gpu(gpu: GpuSample) -> Check:
    name = f"GPU {gpu.index}"
    if gpu.unresponsive:
        return problem(name, "the driver does not answer for it", REPAIR_ADVICE)
    if damage := damage_of(gpu):
        return problem(name, damage, REPAIR_ADVICE)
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
        return warning(name, detail, COOLING_ADVICE if thermal else "Check its power.")
    if gpu.ecc_uncorrected or gpu.remap_pending:
        return warning(name, f"{detail}: it has had memory errors", REPAIR_ADVICE)
    return ok(name, detail)


def has_problem(checks: Sequence[Check]) -> bool:
    return any(check.status is CheckStatus.PROBLEM for check in checks)
