"""Whether a rank waits for its GPU. Such a wait spins, so by its CPU use it looks like work."""

import re

from ddpwatch.model import NAMELESS, RankSample, Thread

STILL_S = 1.0
SPINNING_CORES = 0.03  # so few, since a spinning rank may share its core with many others
_GPU_FUNCTION = re.compile(
    r"^cu(da)?[A-Z]|^cudnn|^cublas|^p?nccl[A-Z]|^hip[A-Zb]|^hsa_|^rocblas|^miopen"
    r"| in lib(cuda|cudart|nccl|amdhip64|hsa-runtime64|rccl)\b"
)


def native_evidence(thread: Thread | None) -> bool | None:
    """Says whether its native frames are inside the GPU's libraries; None if they don't tell."""
    functions = thread.native if thread else ()
    if any(map(_GPU_FUNCTION.search, functions)):
        return True
    return None if not functions or any(f.startswith(NAMELESS) for f in functions) else False


def _gpu_may_wait(rank: RankSample) -> bool:
    """Says whether the rank runs no Python, while its GPU is not seen to be idle or to compute."""
    activity = rank.activity
    if not rank.cuda or activity is None or (rank.still_s or 0) < STILL_S:
        return False
    return activity.gpu_busy is not False and not activity.gpu_computing


def gpu_spins(rank: RankSample) -> bool:
    """Says whether the rank runs no Python, while its GPU is busy and touches no memory."""
    return _gpu_may_wait(rank) and rank.activity is not None and bool(rank.activity.gpu_busy)


def spins(rank: RankSample, thread: Thread | None) -> bool:
    """Says whether the rank acts as if it waits for its GPU, and no native frame denies that."""
    uses_cpu = rank.activity is not None and rank.activity.cpu >= SPINNING_CORES
    return uses_cpu and _gpu_may_wait(rank) and native_evidence(thread) is not False


def spins_on_operation(rank: RankSample, thread: Thread | None) -> bool:
    """Says whether it spins while one of its operations is pending.

    It then waits, whatever its line.
    """
    return rank.waiting_s is not None and spins(rank, thread)


def spins_unread(rank: RankSample, thread: Thread | None) -> bool:
    """Says whether it spins beside a busy GPU with the GIL held, so that its recorder is unread."""
    return gpu_spins(rank) and rank.reporting and not rank.is_readable and spins(rank, thread)
