"""Where a rank is: its phase, and the innermost line of the user's own code."""

import ast
import re
import warnings
from collections.abc import Sequence
from functools import lru_cache

from ddpwatch.diagnose.errors import chain
from ddpwatch.diagnose.evidence import gpu_waits
from ddpwatch.model import Failure, Frame, Phase, RankSample, Thread, Where

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_LIBRARY = re.compile(
    r"^<(?!string>|stdin\b|console>|i?python-input-|pyshell#)"
    r"|/lib(64)?/python3[.\d]*t?/(?!(site|dist)-packages/)|/torchinductor_|/bin/\w*(torchrun|accelerate)$"
    r"|/torch/(nn|autograd|optim|utils|distributed|cuda|multiprocessing|_\w+)[/.]"
)
# The methods that `dataclass` and `namedtuple` write.
_GENERATED = re.compile(r"__(init|repr|eq|[lg][te]|hash|setattr|delattr|create_fn)__|<lambda>")
_FRAMEWORK = re.compile(
    r"-packages/(torch\w*|triton|lightning\w*|pytorch_lightning|accelerate|transformers|datasets"
    r"|deepspeed|numpy|tqdm|filelock|hydra|click|requests|urllib3|ddpwatch)/"
)
_COMPILER = re.compile(
    r"/torch/(_dynamo/convert_frame|_inductor/(compile_fx|codecache|async_compile|autotune_process)"
    r"|utils/(cpp_extension|file_baton))\.py|/triton/(compiler/|runtime/(autotuner|build))"
)
_DISTRIBUTED = re.compile(
    r"/torch/(distributed/(?!checkpoint|elastic|optim)|futures/|nn/parallel/distributed\.py)"
)
_C10D_FILES = ("/distributed_c10d.py", "/c10d_logger.py")
_DEBUGGER_STOPS = {"interaction", "cmdloop", "_cmdloop", "do_wait_suspend", "_do_wait_suspend"}
_DEBUGGER_FILE = re.compile(r"(pdb|bdb|pudb|debugger|pydevd)\w*(\.py|/)")
_SYNCHRONISING = {"item", "cpu", "tolist", "nonzero", "replay", "to"}
_SYNCHRONISING |= {"synchronize", "_cuda_synchronize", "_cuda_emptyCache"}
_CONVERSIONS = ("float", "int", "bool")
_STORE_WAIT = re.compile(r"store\w*\.get\(", re.I)


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return not _INSTALLED.search(file) and not _LIBRARY.search(file)


def _is_generated(frame: Frame) -> bool:
    return frame.file == "<string>" and bool(_GENERATED.fullmatch(frame.function))


def is_users_line(frame: Frame) -> bool:
    """`<string>` names the script of `python -c`, but also code that Python has generated."""
    return is_users(frame.file) and not _is_generated(frame)


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame of the user's code.

    If there is none, it takes one of training code that pip has installed, or else any.
    """
    if len(frames) > 1 and frames[-2].function == "spawn_main":
        frames = frames[:-1]  # multiprocessing starts its child with `python -c`
    own = filter(is_users_line, frames)
    installed = (
        f
        for f in frames
        if not (_is_generated(f) or _LIBRARY.search(f.file) or _FRAMEWORK.search(f.file))
    )
    return next(own, None) or next(installed, None) or next(iter(frames), None)


@lru_cache(maxsize=1024)
def _callee(source: str) -> str:
    for attempt in (f"({source})", source, f"{source} pass"):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(attempt)
        except (SyntaxError, ValueError, RecursionError):
            continue
        call = next((node for node in ast.walk(tree) if isinstance(node, ast.Call)), None)
        return str(getattr(call.func, "attr", getattr(call.func, "id", ""))) if call else ""
    return ""


def source(thread: Thread) -> str:
    return thread.call or (thread.frames[0].code if thread.frames else None) or ""


def callee(thread: Thread) -> str:
    """Returns the native function that the innermost frame calls, as far as its source tells."""
    return _callee(source(thread))


def _frame_index(frames: Sequence[Frame], file: str, *functions: str) -> int | None:
    for index, frame in enumerate(frames):
        if frame.file.endswith(file) and (not functions or frame.function in functions):
            return index
    return None


def in_engine(frames: Sequence[Frame]) -> bool:
    """Inside autograd's C++, with no Python of the user's on top."""
    return bool(frames) and frames[0].file.endswith(
        ("/torch/autograd/graph.py", "/torch/autograd/__init__.py")
    )


def delegates(rank: RankSample) -> list[Thread]:
    """Threads that do the training thread's work while it waits for them."""
    training = rank.training_thread
    frames = training.frames if training else ()
    others = [thread for thread in rank.threads if not thread.training and thread.frames]
    if in_engine(frames):
        return [t for t in others if t.foreign and rank.cuda]
    if _frame_index(frames, "/torch/nn/parallel/parallel_apply.py") is not None:
        return [t for t in others if _frame_index(t.frames, "/parallel_apply.py") is not None]
    return []


def acting(rank: RankSample) -> tuple[Thread | None, tuple[Frame, ...]]:
    """Returns the thread on which the rank's progress depends, and the stack that leads to it."""
    training = rank.training_thread
    frames = training.frames if training else ()
    helper = next(iter(delegates(rank)), None)
    return (helper, helper.frames + frames) if helper else (training, frames)


def calls_c10d_itself(rank: RankSample) -> bool:
    """Says whether the user's code is in a call of torch.distributed, with no library between."""
    frames = acting(rank)[1]
    caller = next((frame for frame in frames if not frame.file.endswith(_C10D_FILES)), None)
    if caller is None or not is_users(caller.file):
        return False
    return caller is not frames[0] or ".wait(" in (caller.code or "")


def joins_at_exit(frames: Sequence[Frame]) -> bool:
    """Says whether Python is exiting, and waits for its threads or child processes."""
    return any(frame.function in ("_shutdown", "_exit_function") for frame in frames)


def _in_debugger(frames: Sequence[Frame]) -> bool:
    return any(f.function in _DEBUGGER_STOPS and _DEBUGGER_FILE.search(f.file) for f in frames)


def _in_optimizer(frames: Sequence[Frame]) -> bool:
    index = _frame_index(frames, "/torch/optim/optimizer.py", "wrapper")
    # Lightning and LBFGS run the whole training step in a closure, inside optimizer.step().
    return index is not None and not any(
        "closure" in f.function or "closure(" in (f.code or "") for f in frames[:index]
    )


def _device_call(rank: RankSample) -> Phase | None:
    """Returns the wait for a GPU that the rank's own line or its native frames show."""
    thread = acting(rank)[0]
    native = gpu_waits.native_evidence(thread)
    if thread is None or native is False:
        return None
    name = callee(thread)
    code = source(thread)
    to_device = name in ("cuda", "to", "copy_") and "cpu" not in code.rpartition(f".{name}(")[2]
    made_there = name in ("tensor", "as_tensor") and "device" in code
    if to_device or made_there or any("HtoD" in function for function in thread.native):
        return Phase.HOST_TO_DEVICE
    # Only for a tensor on a GPU can these take a second.
    converts = (thread.tests_truth or name in _CONVERSIONS) and gpu_waits.spins(rank, thread)
    return Phase.DEVICE if native or converts or name in _SYNCHRONISING else None


def phase_key(rank: RankSample) -> object:
    """Returns a cheap key that is equal for ranks of one snapshot at the same phase and line.

    Stacks are compared by identity. In a large job equal stacks are one object; others just miss.
    """
    stacks = [
        (id(t.frames), t.training, t.foreign, t.stale, t.call, t.tests_truth, t.native)
        for t in rank.threads
    ]
    children = [(id(t.frames), t.stale) for child in rank.children for t in child.threads]
    begun = bool(rank.steps), bool(rank.collectives or rank.heartbeats)
    ended = rank.alive, rank.ended_s is None, rank.has_more_to_do, id(rank.failure)
    spins = gpu_waits.spins(rank, None), rank.waiting_s is None, gpu_waits.spins_unread(rank, None)
    return *stacks, *children, rank.cuda, rank.distributed, begun, ended, spins


def phase(rank: RankSample) -> Phase:
    thread, frames = acting(rank)
    everything = [*rank.threads, *(t for child in rank.children for t in child.threads)]
    if rank.alive and any(_in_debugger(t.frames) for t in everything if not t.stale):
        return Phase.DEBUGGER
    c10d = "/torch/distributed/distributed_c10d.py"
    destroying = _frame_index(frames, c10d, "destroy_process_group") is not None
    if rank.ended_s is not None or (destroying and not rank.has_more_to_do):
        return Phase.EXIT
    on_operation = gpu_waits.spins_on_operation(rank, thread)
    spins = on_operation or gpu_waits.spins_unread(rank, thread)
    if thread is None or not frames:
        return Phase.DEVICE if spins else Phase.UNKNOWN
    # A compiler's frames also lie under the launches of its kernels.
    if not on_operation and any(_COMPILER.search(frame.file) for frame in frames):
        return Phase.COMPILE
    if in_collective(rank):
        return Phase.COLLECTIVE
    if rank.cuda and not in_engine(frames) and ((device := _device_call(rank)) or spins):
        return device or Phase.DEVICE
    if any(in_engine([frame]) for frame in frames):
        return Phase.BACKWARD
    if _in_optimizer(frames):
        return Phase.OPTIMIZER
    if _frame_index(frames, "/torch/utils/data/dataloader.py") is not None:
        return Phase.LOADER
    if _frame_index(frames, "/torch/nn/modules/module.py", "_call_impl") is not None:
        return Phase.FORWARD
    return Phase.SCRIPT if rank.steps or rank.collectives or rank.heartbeats else Phase.STARTUP


def only_seems_to_wait(rank: RankSample) -> bool:
    """Says whether only the rank's behaviour suggests a wait for its GPU.

    A long native call looks the same.
    """
    return rank.phase is Phase.DEVICE and _device_call(rank) is None


def waits_unread(rank: RankSample) -> bool:
    """Says whether it waits for its GPU with the GIL held, and its operations could not be read."""
    on_device = rank.phase in (Phase.DEVICE, Phase.HOST_TO_DEVICE)
    return on_device and rank.distributed and gpu_waits.spins_unread(rank, None)


def in_distributed(thread: Thread) -> bool:
    """Says whether its innermost frame is torch.distributed's own, or DDP's."""
    if not thread.frames or thread.frames[0].function in ("to_map", "_recursive_to"):
        return False  # in these two, DDP only moves its inputs to the device
    return bool(_DISTRIBUTED.search(thread.frames[0].file))


def in_collective(rank: RankSample) -> bool:
    """Says whether the training thread is in a collective, or may be waiting for its result."""
    thread, frames = acting(rank)
    if thread is None or not frames:
        return False
    creating = _frame_index(
        frames, "/distributed_c10d.py", "init_process_group", "_new_group_with_tag"
    )
    if creating is not None or in_distributed(thread):
        return True
    code = source(thread)
    waits = (
        callee(thread) == "wait" and "os.wait" not in code and not _LIBRARY.search(frames[0].file)
    )
    return rank.distributed and (waits or bool(_STORE_WAIT.search(code)))


def polls(rank: RankSample) -> bool:
    """Says whether it waits for an operation by asking again and again."""
    return any("is_completed" in (frame.code or "") for frame in acting(rank)[1][:1])


def blocked_worker(rank: RankSample) -> Thread | None:
    """Returns the one loader worker that has not finished its batch."""
    for thread in (t for child in rank.children for t in child.threads):
        index = _frame_index(thread.frames, "/torch/utils/data/_utils/worker.py", "_worker_loop")
        # A forked worker's stack goes on into its parent's frames.
        if index and not thread.frames[index - 1].file.endswith("/multiprocessing/queues.py"):
            return Thread(thread.name, thread.frames[:index])
    return None


def in_dataset(rank: RankSample) -> list[Frame]:
    """Returns the user's frames inside a loader's fetch, in the rank or in its busy worker."""
    worker = blocked_worker(rank)
    frames = worker.frames if worker else acting(rank)[1]
    fetch = _frame_index(frames, "/torch/utils/data/_utils/fetch.py", "fetch")
    return [frame for frame in frames[: fetch or 0] if is_users_line(frame)]


def failure_of(rank: RankSample) -> Failure | None:
    """Returns the rank's exception, unless it stayed inside a library or only ends an iteration."""
    failure = rank.failure
    if failure is None or failure.fatal:
        return failure
    routine = failure.type in ("StopIteration", "GeneratorExit", "Empty")
    return None if routine or not any(is_users(f.file) for f in failure.frames) else failure


def shown_stack(rank: RankSample, *, at_raise: bool = False) -> tuple[Frame, ...]:
    """Returns the stack that explains the rank.

    That is its own, its exception's, or the stack of what it waits for.
    """
    frames = acting(rank)[1]
    failure = failure_of(rank)
    if failure and failure.frames and (at_raise or not frames):
        frames = (*chain.frames_in_worker(failure), *failure.frames)
    elif (
        rank.phase is Phase.LOADER
        and (worker := blocked_worker(rank))
        and any(is_users(f.file) for f in worker.frames)
    ):
        frames = worker.frames
    elif rank.phase is Phase.EXIT and not any(is_users(frame.file) for frame in frames):
        # Python is joining a thread or a child that does not end.
        lingering = [
            *(t for t in rank.threads if not t.stale),
            *(t for child in rank.children for t in child.threads),
        ]
        users = (t.frames for t in lingering if any(is_users(f.file) for f in t.frames))
        frames = next(users, frames)
    return frames


def where(rank: RankSample, *, at_raise: bool = False) -> Where | None:
    frames = shown_stack(rank, at_raise=at_raise)
    failure = failure_of(rank)
    frame = users_frame(frames)
    if frame is None:
        return None
    found = rank.phase
    at_failure = failure and failure.frames and frames[-1] is failure.frames[-1]
    if at_failure or not rank.alive:
        thread = Thread("", frames, training=True)
        found = phase(RankSample(rank.rank, rank.state, steps=rank.steps, threads=(thread,)))
    return Where(rank.rank, found, frame.file, frame.line, frame.function, frame.code)
