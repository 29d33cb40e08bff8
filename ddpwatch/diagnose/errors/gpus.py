"""Errors of CUDA and ROCm, and of their libraries."""

import re

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, GpuSample, Retry

_RUNTIME = r"(\b(CUDA|Cuda|HIP)( driver| runtime)? (error|failure)|Triton Error \[\w+\])[^\n]*"
_BLAS = r"(CU|HIP)BLAS_STATUS_"
_SYNCHRONOUSLY = "CUDA_LAUNCH_BLOCKING=1 (on ROCm, AMD_SERIALIZE_KERNEL=3)"

PATTERNS = (
    ErrorPattern(
        Cause.GPU_HARDWARE,
        r"uncorrectable (ECC|NVLink) error|GPU is lost|fallen off the bus"
        r"|(cuda|hip)ErrorECC(Un|Not)[Cc]orrectable",
        Retry.ELSEWHERE,
        "a fault of the GPU or its links. Take the node out of service, and see dmesg for an Xid.",
    ),
    ErrorPattern(
        Cause.CUDA_VERSION,
        r"Driver/library version mismatch|unsupported display driver"
        r"|forward compatibility was attempted|CUDA driver is a stub library",
        Retry.NO,
        "the driver's library is not the version that the kernel has loaded. Reboot after a driver"
        " update, and take CUDA's compat and stubs folders out of LD_LIBRARY_PATH.",
    ),
    ErrorPattern(
        Cause.CUDA_VERSION,
        r"no kernel image|driver version is insufficient|compiled with an unsupported toolchain"
        r"|driver on your system is too old|not supported in the installed CUDA driver"
        r"|invalid device function|device kernel image is invalid|PTX JIT compilation failed"
        r"|hipErrorNoBinaryForGpu|(CUDNN_|CUBLAS_|HIPBLAS_)STATUS_\w*ARCH_MISMATCH"
        r"|hipBLASLt on an? unsupported architecture|Cannot read \S*TensileLibrary",
        Retry.NO,
        "this build of torch, or of an extension, does not fit the GPU or the driver. Install one"
        " for the GPU's architecture; on NVIDIA, `ddpwatch doctor` compares the versions.",
    ),
    ErrorPattern(
        Cause.CUDA_VERSION,
        r"CUDNN_STATUS_\w*(VERSION_MISMATCH|LOADING_FAILED)|cuDNN version (incompatib|mismatch)",
        Retry.NO,
        "the cuDNN that was loaded is not the version that this torch build needs. Take other"
        " copies out of LD_LIBRARY_PATH, or reinstall torch.",
    ),
    ErrorPattern(
        Cause.CUDA_AFTER_FORK,
        r"Cannot re-initialize (CUDA|XPU) in forked subprocess|create new processes if CUDA is"
        r" already initialized|CUDA has been initialized before the `notebook_launcher`",
        Retry.NO,
        "a process was forked after its parent had used the GPU. Start it with spawn (for a loader,"
        ' multiprocessing_context="spawn"), or keep its code off the GPU.',
    ),
    ErrorPattern(
        Cause.CUDA_AFTER_FORK,
        _RUNTIME + "initialization error",
        Retry.NO,
        "a forked loader worker touched a tensor on the GPU. Keep the dataset on the CPU, or pass"
        ' multiprocessing_context="spawn".',
        within=r"/torch/utils/data/_utils/worker\.py",
    ),
    ErrorPattern(
        Cause.GPU_OUT_OF_MEMORY,
        r"\b(CUDA|Cuda|HIP|XPU)\b[^\n]*out of memory|(CU|HIP)\w+_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEM"
        r"|(cuda|hip)Error(OutOfMemory|MemoryAllocation)|CUDNN_STATUS_\w*DEVICE_ALLOCATION_FAILED"
        r"|miopenStatusAllocFailed|rocblas_status_memory_error|Failed to CUDA [cm]alloc"
        r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        Retry.NO,
        "the GPU is full. Lower the batch size, or look for other processes on it with `ddpwatch"
        " doctor`.",
    ),
    ErrorPattern(
        Cause.GPU_LIBRARY_FAILED,
        rf"(CUDNN_STATUS_|CUSOLVER_STATUS_|CUSPARSE_STATUS_|{_BLAS})NOT_INITIALIZED"
        r"|miopenStatusNotInitialized|unable to find an engine to execute this computation"
        r"|Unable to find a valid cuDNN algorithm",
        Retry.NO,
        "the library's version does not fit this torch build or the driver (look for another copy"
        " on LD_LIBRARY_PATH), or the GPU had no memory left for it. An earlier kernel's fault,"
        " such as an index out of range, shows with CUDA_LAUNCH_BLOCKING=1.",
    ),
    ErrorPattern(
        Cause.GPU_LIBRARY_FAILED,
        r"miopenStatusInternalError|MIOpen[^\n]*(SQLite|sqlite_db)",
        Retry.MAYBE,
        "most often MIOpen can't lock or write its cache, which ranks share. Point"
        " MIOPEN_USER_DB_PATH and MIOPEN_CUSTOM_CACHE_DIR at a folder on the node's own disk.",
    ),
    ErrorPattern(
        Cause.DEVICE_ASSERT,
        r"device-side assert triggered",
        Retry.NO,
        "an index or a label out of range. The line may be later than the cause: run with"
        f" {_SYNCHRONOUSLY}.",
    ),
    ErrorPattern(
        Cause.GPU_PEER_ACCESS,
        r"peer access is not supported|peer mapping resources exhausted|P2P is disabled between"
        r"|P2P not supported between|Could not enable P2P between|(cuda|hip)Ipc\w+Handle failed"
        r"|doesn't support faster communication broadband via P2P",
        Retry.NO,
        "these GPUs can't reach each other's memory. NCCL_P2P_DISABLE=1 works around it, at a cost"
        " in speed; then check ACS and the IOMMU, and that ranks share an IPC namespace.",
    ),
    ErrorPattern(
        Cause.GPU_PEER_ACCESS,
        r"Failed to bind NVLink SHARP|NCCL_NVLS_ENABLE=0|transport/nvls\.cc",
        Retry.NO,
        "NCCL could not set up NVLink SHARP. NCCL_NVLS_ENABLE=0 works around it; then check the"
        " fabric manager and the NVSwitches.",
        unless="out of memory",
    ),
    ErrorPattern(
        Cause.CUDA_BAD_ARGUMENT,
        rf"{_RUNTIME}(misaligned address|invalid (configuration )?argument|too many resources)"
        rf"|CUDNN_STATUS_(BAD_PARAM|NOT_SUPPORTED)|{_BLAS}(INVALID_VALUE|NOT_SUPPORTED)"
        r"|miopenStatus(BadParm|NotImplemented|UnsupportedOp)",
        Retry.NO,
        "a shape or a layout that the kernel can't take, or a GPU newer than this torch build"
        f" supports well. Run with {_SYNCHRONOUSLY}, and try a newer torch.",
    ),
    ErrorPattern(
        Cause.CUDA_EXECUTION,
        r"Invalid access of peer GPU memory|illegal memory access|an illegal instruction was"
        r"|unspecified launch failure|launch timed out and was|Memory access fault by GPU"
        rf"|{_RUNTIME}(unknown error|hardware stack error|invalid program counter)"
        rf"|(CUDNN_STATUS_|{_BLAS})(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)"
        r"|CUFFT_(INTERNAL_ERROR|EXEC_FAILED)|CUSOLVER_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
        r"|rocblas_status_internal_error|miopenStatusUnknownError|hipError(IllegalAddress|LaunchFa)"
        r"|HSA_STATUS_ERROR_(EXCEPTION|MEMORY_)",
        Retry.MAYBE,
        "the code or the hardware. At random steps and always on one card, suspect that card: see"
        " dmesg for an Xid and run `ddpwatch doctor --stress 5m`. At the same step, run with"
        f" {_SYNCHRONOUSLY}.",
    ),
    ErrorPattern(
        Cause.GPU_CONFIGURATION,
        r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        Retry.NO,
        "two ranks use one GPU. Call torch.cuda.set_device(LOCAL_RANK) before the first collective,"
        " and keep --nproc-per-node within the number of visible GPUs.",
    ),
    ErrorPattern(
        Cause.GPU_CONFIGURATION,
        r"invalid device ordinal|Attempting to deserialize object on CUDA device \d+ but"
        r"|device >= 0 && device < num_gpus",
        Retry.NO,
        "there is no GPU of that number. Check --nproc-per-node, CUDA_VISIBLE_DEVICES and"
        " torch.load's map_location, and number GPUs by LOCAL_RANK, not RANK.",
    ),
    ErrorPattern(
        Cause.GPU_CONFIGURATION,
        r"No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|not compiled with (CUDA|XPU)"
        r"|No XPU devices are available"
        r"|no (CUDA|ROCm)-capable device is detected|ProcessGroupNCCL is only supported with GPUs"
        r"|CUDA driver initialization failed|on a CUDA device but torch\.cuda\.is_available",
        Retry.NO,
        "torch sees no GPU. Check CUDA_VISIBLE_DEVICES, that the job or its container was given"
        " GPUs, the driver, and that this is not a CPU build of torch.",
    ),
    ErrorPattern(
        Cause.GPU_UNAVAILABLE,
        r"system not yet initialized",
        Retry.MAYBE,
        "GPUs that are joined by NVSwitch need NVIDIA's fabric manager. Start it with `systemctl"
        " start nvidia-fabricmanager`, and check that its version is the driver's.",
    ),
    ErrorPattern(
        Cause.CUDA_EXECUTION,
        r"(UR|ZE)_RESULT_ERROR_DEVICE_LOST|PI_ERROR_DEVICE_NOT_AVAILABLE",
        Retry.MAYBE,
        "the driver has reset this Intel GPU, as it does after a fault in a kernel or when memory"
        " runs short. Lower the batch size, see dmesg, and update the driver.",
    ),
    ErrorPattern(
        Cause.GPU_OUT_OF_MEMORY,
        r"(UR_RESULT|ZE_RESULT|PI)_ERROR_OUT_OF_(RESOURCES|DEVICE_MEMORY|HOST_MEMORY)",
        Retry.NO,
        "this Intel GPU has run out of memory, or of another resource. Lower the batch size; if"
        " that changes nothing, update the driver and torch.",
    ),
    ErrorPattern(
        Cause.GPU_UNAVAILABLE,
        r"devices?(\(s\))? (is/are|are|is) busy or unavailable"
        r"|MPS client failed to connect|MPS server is not ready",
        Retry.MAYBE,
        "another process holds the GPU in exclusive mode, or MPS is not up. Try again later.",
    ),
    ErrorPattern(
        Cause.GPU_UNAVAILABLE,
        r"CUDA unknown error - this may be due|Unexpected error from (cuda|hip)GetDeviceCount"
        r"|(Failed to|Can't) initialize NVML|nvmlInit\w*\(\) failed",
        Retry.MAYBE,
        "the driver did not start in this process. Run `ddpwatch doctor` on the node, and set"
        " CUDA_VISIBLE_DEVICES before torch first uses a GPU.",
        general=True,
    ),
)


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
