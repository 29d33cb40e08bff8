"""Errors of Triton, torch.compile, cuDNN's graphs, and extensions that are built on first use."""

from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Retry

PATTERNS = (
    ErrorPattern(
        Cause.KERNEL_UNSUPPORTED,
        r"No execution plans support the graph|No valid execution plans built"
        r"|No valid engine configs for|mha_graph\W+execute",
        Retry.NO,
        "cuDNN has no kernel for this operation, most often attention with these shapes. Call"
        " torch.backends.cuda.enable_cudnn_sdp(False), or upgrade torch and cuDNN. It also fails"
        " so if it can't load libnvrtc.",
    ),
    ErrorPattern(
        Cause.KERNEL_UNSUPPORTED,
        r"out of resource: [\w ]+, Required: \d+, Hardware limit",
        Retry.NO,
        "this Triton kernel needs more shared memory or registers than the GPU has. Lower its block"
        " sizes or num_stages, or use another implementation of that layer.",
    ),
    ErrorPattern(
        Cause.KERNEL_UNSUPPORTED,
        r"too old to be supported by the triton GPU compiler|Required aspect fp64 is not supported"
        r"|FlashAttention only supports Ampere|^RuntimeError: No available kernel\. Aborting",
        Retry.NO,
        "this GPU can't run the kernel that was asked for. Use another implementation or dtype, or"
        " a newer GPU.",
    ),
    ErrorPattern(
        Cause.DEVICE_MISMATCH,
        r"Pointer argument \(at \d+\) cannot be accessed from Triton",
        Retry.NO,
        "a Triton kernel was given a tensor that is on the CPU or on another GPU. Move it to this"
        " rank's device, and call torch.cuda.set_device(LOCAL_RANK).",
    ),
    ErrorPattern(
        Cause.COMPILER_MISSING,
        r"Failed to find C compiler|No working C\+\+ compiler found|Ninja is required to load C\+\+"
        r"|Cannot find a working triton installation|libcuda\.so cannot found"
        r"|Python\.h: No such file|CUDA_HOME (environment variable is not set|does not exist)"
        r"|Unable to JIT load the \w+ op|CalledProcessError: Command .*(cuda_utils|hip_utils)",
        Retry.NO,
        "kernels are compiled on first use, and this node lacks a tool for that. Install gcc, g++,"
        " ninja and Python's headers, and for an extension also CUDA's toolkit; or use a `devel`"
        " image.",
    ),
    ErrorPattern(
        Cause.GPU_CONFIGURATION,
        r"0 active drivers \(\[\]\)",
        Retry.NO,
        "Triton sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the job was given GPUs.",
    ),
    ErrorPattern(
        Cause.COMPILE_FAILED,
        r"accessing tensor output of CUDAGraphs that has been overwritten",
        Retry.NO,
        "a compiled function's output was used after its next call had overwritten it. Clone the"
        " output, or call torch.compiler.cudagraph_mark_step_begin() before each step.",
    ),
    ErrorPattern(
        Cause.COMPILE_FAILED,
        r"^(FailOnRecompileLimitHit|RecompileLimitExceeded)\b",
        Retry.NO,
        "a function was compiled too often. TORCH_LOGS=recompiles says why; mark the sizes that"
        " change as dynamic.",
    ),
    ErrorPattern(
        Cause.COMPILE_FAILED,
        r"^(BackendCompilerFailed|InductorError|CompilationError|PTXASError|CppCompileError)\b"
        r"|PassManager::run failed|Error building extension",
        Retry.MAYBE,
        "the compiler failed. Run without torch.compile, or without this kernel, to see whether the"
        " model is sound. Then check that the versions of torch, Triton and CUDA belong together.",
        general=True,
    ),
)
