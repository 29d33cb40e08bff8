"""Known error messages: the likely cause, the next step, and whether a restart can help."""

import re
from dataclasses import dataclass

from ddpwatch.model import Cause, Failure, GpuSample, Retry


@dataclass(frozen=True, slots=True)
class ErrorPattern:
    cause: Cause
    pattern: str
    retry: Retry
    advice: str
    symptom: bool = False  # True if another rank's failure or stall causes this error


# The first match wins, so inner errors stand before those that wrap them.
PATTERNS = (
    ErrorPattern(
        Cause.GPU_HARDWARE,
        r"uncorrectable (ECC|NVLink) error|GPU is lost|fallen off the bus",
        Retry.ELSEWHERE,
        "a fault of the GPU or its links. Take the node out of service, and see dmesg for an Xid.",
    ),
    ErrorPattern(
        Cause.CUDA_VERSION,
        r"no kernel image|driver version is insufficient|unsupported toolchain|unsupported display"
        r" driver|driver on your system is too old|CUDNN_STATUS_(ARCH|\w*VERSION)_MISMATCH",
        Retry.NO,
        "this torch build does not fit the GPU or the driver. `ddpwatch doctor` compares them.",
    ),
    ErrorPattern(
        Cause.GPU_OUT_OF_MEMORY,
        r"(CUDA|Cuda|HIP)[^\n]*out of memory|_ALLOC_FAILED|CUDNN_STATUS_NOT_INITIALIZED",
        Retry.NO,
        "the GPU is full. Lower the batch size, or look for other processes on it with `ddpwatch"
        " doctor`.",
    ),
    ErrorPattern(
        Cause.DEVICE_ASSERT,
        r"device-side assert triggered",
        Retry.NO,
        "an index or a label out of range. The line may be later than the cause: run with"
        " CUDA_LAUNCH_BLOCKING=1.",
    ),
    ErrorPattern(
        Cause.CUDA_BAD_ARGUMENT,
        r"misaligned address|(CUDA error|Cuda failure)[^\n]*invalid (configuration"
        r" )?argument|CUDNN_STATUS_(BAD_PARAM|NOT_SUPPORTED)",
        Retry.NO,
        "a shape or a layout that the kernel can't take, or a GPU newer than this torch build"
        " supports well. Run with CUDA_LAUNCH_BLOCKING=1, and try a newer torch.",
    ),
    ErrorPattern(
        Cause.CUDA_EXECUTION,
        r"Invalid access of peer GPU memory|illegal memory access|an illegal instruction"
        r"|unspecified launch failure|launch timed out|(CUDA|HIP) error: unknown error"
        r"|CU(DNN|BLAS)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)",
        Retry.MAYBE,
        "the code or the hardware. At random steps and always on one card, suspect that card: see"
        " dmesg for an Xid and run `ddpwatch doctor --stress 5m`. At the same step, run with"
        " CUDA_LAUNCH_BLOCKING=1.",
    ),
    ErrorPattern(
        Cause.GPU_CONFIGURATION,
        r"invalid device ordinal|ncclInvalid(Usage|Argument)|Duplicate GPU detected|No CUDA GPUs"
        r" are available|Found no NVIDIA driver|not compiled with CUDA",
        Retry.NO,
        "more ranks than GPUs, or two ranks on one. Check --nproc-per-node, CUDA_VISIBLE_DEVICES"
        " and torch.cuda.set_device.",
    ),
    ErrorPattern(
        Cause.GPU_UNAVAILABLE,
        r"busy or unavailable|system not yet initialized",
        Retry.MAYBE,
        "another process holds the GPU in exclusive mode, or the fabric manager is not up. Try"
        " again later.",
    ),
    ErrorPattern(
        Cause.DDP_UNUSED_PARAMETERS,
        r"Expected to have finished reduction",
        Retry.NO,
        "some parameters got no gradient in the step before. Pass find_unused_parameters=True to"
        " DDP, or use every output in the loss.",
    ),
    ErrorPattern(
        Cause.DDP_MARKED_TWICE,
        r"mark a variable ready only once|marked as ready twice",
        Retry.NO,
        "a parameter is used in two backward passes, as under reentrant checkpointing. Pass"
        " use_reentrant=False, or static_graph=True to DDP.",
    ),
    ErrorPattern(
        Cause.DDP_MODELS_DIFFER,
        r"DDP expects same model across all ranks|appears not to match (sizes|strides) of the same"
        r" param",
        Retry.NO,
        "the ranks built different models. Build the same one everywhere before wrapping it.",
    ),
    ErrorPattern(
        Cause.COLLECTIVE_MISMATCH,
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives",
        Retry.NO,
        "ranks made different collective calls. Look for one under a condition on the rank or the"
        " data.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.PORT_IN_USE,
        r"server socket has failed to listen",
        Retry.MAYBE,
        "another program, or an earlier job, has the port. Choose another MASTER_PORT.",
    ),
    ErrorPattern(
        Cause.SCRIPT_MISSING,
        r"^_Error: .*(No module named|Error while finding module)",
        Retry.NEVER,
        "check the module's name and the working directory.",
    ),
    ErrorPattern(
        Cause.SHARED_MEMORY,
        r"insufficient shared memory|out of shared memory|unable to (write to|allocate)"
        r" (file|shared memory)|Error while (creating|attaching to) shared memory segment",
        Retry.NO,
        "/dev/shm is full. Enlarge it (docker --shm-size, or an emptyDir in memory), or use fewer"
        " loader workers.",
    ),
    ErrorPattern(
        Cause.LOCKED_MEMORY,
        r"ibv_(reg_mr|create_qp|create_cq)\w* failed with error Cannot allocate memory",
        Retry.NO,
        "InfiniBand can't pin memory. Lift the limit: `ulimit -l unlimited`, or docker --ulimit"
        " memlock=-1.",
    ),
    ErrorPattern(
        Cause.LOADER_WORKER_DIED,
        r"DataLoader worker \(pid",
        Retry.MAYBE,
        "a loader worker was killed, often for lack of memory. Use fewer workers; num_workers=0"
        " shows a crash in place.",
    ),
    ErrorPattern(
        Cause.COLLECTIVE_TIMEOUT,
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms|wait timeout"
        r" after|Timed out after \d+ seconds waiting for clients|failed to pass"
        r" monitoredBarrier|[Ss]ocket Timeout|NCCL operation timed out",
        Retry.MAYBE,
        "torch's own timeout ended a wait. If the holdout was only slow, raise `timeout=` in"
        " init_process_group.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.PEER_LOST,
        r"(?s)(gloo|^Dist\w*Error).*(Connection (closed|reset|refused)|Broken pipe|Socket"
        r" closed|(Read|Write) error|Failed to recv|pair closure)|nccl(Remote|System)Error|NCCL"
        r" communicator was aborted",
        Retry.YES,
        "a peer died or the network failed. Look at the other nodes' logs; NCCL_DEBUG=INFO shows"
        " the connection.",
        symptom=True,
    ),
    ErrorPattern(
        Cause.NCCL_ERROR,
        r"ncclUnhandledCudaError|ncclInternalError",
        Retry.MAYBE,
        "NCCL met an error that it does not name. Run with NCCL_DEBUG=INFO to see it.",
    ),
)


def classify(message: str) -> ErrorPattern | None:
    return next((kind for kind in PATTERNS if re.search(kind.pattern, message)), None)


def kind_of(failure: Failure) -> ErrorPattern | None:
    """Classifies by its own message, or else by its causes', starting from the earliest."""
    messages = f"{failure.type}: {failure.message}", *reversed(failure.causes)
    return next(filter(None, map(classify, messages)), None)


def unsupported_gpu(gpu: GpuSample, architectures: str) -> str | None:
    """Says so if a build for `architectures` ("sm_80 compute_90") has no kernels for the GPU."""
    built = [(int(m[1]), int(m[2])) for m in re.finditer(r"sm_(\d+)(\d)", architectures)]
    if gpu.capability is None or not built:
        return None
    major, minor = gpu.capability
    # Machine code runs on later minor versions of its own major version.
    if any(own == major and least <= minor for own, least in built):
        return None
    age = "newer" if gpu.capability > min(built) else "older"
    return (
        f"{gpu.name or 'the GPU'} (sm_{major}{minor}) is {age} than this torch build's kernels "
        f"({architectures}); install a build that lists it"
    )
