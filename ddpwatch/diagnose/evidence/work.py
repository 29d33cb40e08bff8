"""Whether a rank that makes no progress is working, standing still, or blocked."""

import re

from ddpwatch.diagnose.evidence import phases
from ddpwatch.model import Activity, Phase, RankSample

STANDS_STILL_S = 1.0
BUSY_CORES = 0.25  # a training thread that uses this much is working
BURSTY_CORES = 0.03  # so is one that uses this much, in bursts longer than a polling loop's
BURST_S = 0.001
SUBSTANTIAL_CORES = 0.15
SUBSTANTIAL_BYTES = 32_000
PROXY_CORES = 1.1  # what NCCL's proxy thread burns for each waiting group
KEEPALIVE_BYTES = 2_000  # per second; NCCL sends some even on idle connections
DEVICE_PHASES = (Phase.DEVICE, Phase.HOST_TO_DEVICE)
_SPINS_WHILE_WAITING = (Phase.BACKWARD, Phase.COLLECTIVE, *DEVICE_PHASES)
_NETWORK_FILE = re.compile(
    r"/(socket|ssl|selectors|ftplib)\.py$|/(http|urllib3?|asyncio|requests|httpcore)/"
)
_NETWORK_CALLS = ("recv", "recv_into", "send", "sendall", "sendfile")


def stands_still(rank: RankSample) -> bool:
    return (rank.still_s or 0) >= STANDS_STILL_S


def inside_torch(rank: RankSample) -> bool:
    """Says whether it is in a device call or in autograd's C++.

    There, a wait for a peer looks like any other stall.
    """
    return rank.phase in DEVICE_PHASES or phases.in_engine(phases.acting(rank)[1])


def waits_spin(rank: RankSample) -> bool:
    """Says whether a wait can burn CPU.

    A wait in gloo sleeps, but one in a GPU's driver or in another backend may spin.
    """
    return rank.cuda or any(group.backend not in (None, "gloo") for group in rank.groups or ())


def _native_cpu(rank: RankSample, activity: Activity) -> float:
    """Leaves out NCCL's proxy threads, which have no name unless NCCL_SET_THREAD_NAME is set."""
    unrecorded = rank.collectives is None or bool(rank.unread) or bool(activity.gpu_busy)
    if not (rank.cuda and rank.distributed and (unrecorded or rank.waiting_s is not None)):
        return activity.native_cpu
    return activity.native_cpu - PROXY_CORES * max(1, len(rank.groups or ()))


def computes(activity: Activity) -> bool:
    bursts = activity.cpu >= BURSTY_CORES and activity.cpu >= activity.wakeups * BURST_S
    return activity.cpu >= BUSY_CORES or bursts


def _receives(rank: RankSample, activity: Activity) -> bool:
    """Sockets belong to a process, so a trickle counts only if it can be the training thread's."""
    if not activity.socket_io or not activity.wakeups:
        return False
    thread = rank.training_thread
    if thread and rank.phase is not Phase.LOADER:
        in_library = any(_NETWORK_FILE.search(f.file) for f in thread.frames[:3])
        if in_library or phases.callee(thread) in _NETWORK_CALLS:
            return True
    alone = not any(t.woke for t in rank.threads if not t.training)
    return (
        alone
        and activity.socket_io >= KEEPALIVE_BYTES * rank.cuda
        and rank.phase not in (Phase.LOADER, *_SPINS_WHILE_WAITING)
    )


def _threads_compute(rank: RankSample) -> bool:
    helpers = phases.delegates(rank) if stands_still(rank) else []
    others = (t for t in rank.threads if not t.training and t not in helpers)
    return sum(t.cpu or 0 for t in others) >= SUBSTANTIAL_CORES


def transfers(rank: RankSample) -> bool:
    return rank.activity is not None and (rank.activity.socket_io or 0) >= SUBSTANTIAL_BYTES


def doing(rank: RankSample) -> str | None:
    """Says what work the rank is seen to do, in words; None if none."""
    activity = rank.activity
    if activity is None:
        return None
    # In these phases waits spin, so CPU use is not work unless Python code runs too.
    spinning = rank.phase in _SPINS_WHILE_WAITING and rank.still_s != 0
    native_cpu = 0 if spinning else _native_cpu(rank, activity)
    # While torch tries to reach its store, it reads the resolver's files and logs warnings.
    retrying = rank.init is not None and not rank.init.has_store and stands_still(rank)
    if activity.io and not retrying:
        return "reading or writing"
    if computes(activity) and not spinning:
        return "computing"
    if transfers(rank) or _receives(rank, activity):
        return "using the network"
    launches_kernels = rank.still_s == 0 and rank.phase in DEVICE_PHASES
    if activity.gpu_computing or (activity.gpu_busy and launches_kernels):
        return "computing on its GPU"
    if _threads_compute(rank) or native_cpu >= SUBSTANTIAL_CORES:
        return "computing in another thread"
    if activity.child_cpu >= SUBSTANTIAL_CORES:
        return "computing in a child process"
    if activity.other_io >= SUBSTANTIAL_BYTES:
        return "reading or writing in the background"
    return None


def blocked(rank: RankSample) -> bool:
    """Says whether the rank can do nothing until an operation ends.

    Having one pending is not enough.
    """
    activity = rank.activity
    if not rank.is_readable or activity is None or not stands_still(rank):
        return False
    if transfers(rank) or activity.gpu_computing or _threads_compute(rank):
        return False
    if computes(activity) and not waits_spin(rank):
        return False
    return phases.in_collective(rank) or inside_torch(rank)
