"""Whether a GPU is hot or faulty, whose it is, and what that adds to a verdict."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ddpwatch.model import Cause, GpuPoint, GpuSample, RankSample, Snapshot, Tier, Verdict
from ddpwatch.model.gpus import Throttle, Xid
from ddpwatch.text import count, duration, name_ranks

DEFAULT_LIMIT_C = 90  # for a card that gives no limit of its own
BEFORE_STALL_S = 30.0  # heat or an Xid from longer before a stall is taken to be unrelated
TEMPERATURE_RISE_S = 600.0
MAX_GPUS_SHOWN = 3

# NVIDIA's catalogue asks for a reset, a drain or a reboot after these. It does so for 109 too, but
# applications cause that one, and the driver's recovery action shows when a reset is really due.
FATAL_XIDS = frozenset(
    {46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
)
NVLINK_XIDS = range(144, 151)  # each has fatal forms and harmless ones
APPLICATION_XIDS = frozenset({8, 13, 31, 32, 68, 109})
# Notes, and echoes of other events, which the catalogue says to ignore. Ending a rank causes a 45.
SILENT_XIDS = frozenset(
    {37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 154, 157, 160, 161}
)
_XID_MEANINGS = {
    13: "a kernel raised an exception",
    31: "a bad memory access",
    48: "an uncorrectable memory error",
    64: "row remapping failed",
    74: "an NVLink error",
    79: "it fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    119: "its firmware timed out",
    120: "its firmware failed",
}
_GPU_WORDS = re.compile(r"CUDA|cudaError|CUDNN|CUBLAS|NCCL|NVML|\bGPUs?\b|HIP error")
_DEVICE_ERROR = re.compile(r"(cuda|cudnn|cublas|nccl|hip)[ _](error|status)", re.I)


def limit_c(gpu: GpuSample) -> int:
    """Returns the core temperature from which this card counts as hot."""
    limits = ((gpu.max_operating_c, 0), (gpu.slowdown_c, 2), (gpu.shutdown_c, 5))
    return min((c - short for c, short in limits if c is not None), default=DEFAULT_LIMIT_C)


def headroom_c(gpu: GpuSample) -> int | None:
    """Degrees left until the core or the memory is hot."""
    pairs = ((limit_c(gpu), gpu.temperature_c), (gpu.memory_max_c, gpu.memory_temperature_c))
    return min((limit - c for limit, c in pairs if limit and c is not None), default=None)


def is_hot(gpu: GpuSample) -> bool:
    headroom = headroom_c(gpu)
    if Throttle.THERMAL in (gpu.throttle or ()):
        return headroom is None or headroom <= 15  # far below that, waiting cools nothing
    return headroom is not None and headroom <= 0


def near_shutdown(gpu: GpuSample) -> bool:
    """So hot that the card's own slowdown is not holding it. Never on a guessed limit."""
    if gpu.temperature_c is None:
        return False
    if gpu.shutdown_c is None:
        return gpu.slowdown_c is not None and gpu.temperature_c >= gpu.slowdown_c + 3
    past_slowdown = max(gpu.shutdown_c - 5, (gpu.slowdown_c or 0) + 1)
    return gpu.temperature_c >= min(past_slowdown, gpu.shutdown_c - 1)


def broken(gpu: GpuSample) -> str | None:
    """Says why no job should start on this GPU, as a clause: "it is lost"."""
    damage = damage_of(gpu)
    return damage and f"it {damage}"


def label(gpu: GpuSample) -> str:
    return f"GPU {gpu.index}" + (f" of {gpu.host}" if gpu.node is not None else "")


def unfit(gpus: Iterable[GpuSample]) -> str | None:
    """Says why the job must not restart on these GPUs, if one of them is broken."""
    for gpu in gpus:
        if reason := broken(gpu):
            return f"{label(gpu)} is not fit to restart on: {reason}"
    return None


def is_fatal(xid: Xid) -> bool:
    """Only the kernel log marks an NVLink Xid as fatal. Without it, `needs_reset` shows that."""
    return xid.code in FATAL_XIDS or (xid.code in NVLINK_XIDS and bool(xid.fatal))


def damage_of(gpu: GpuSample) -> str | None:
    if fatal := [xid.code for xid in gpu.xids if is_fatal(xid)]:
        return f"reported {name_xid(fatal[0])}"
    if gpu.lost:
        return "is lost to the driver"
    if gpu.needs_reset:
        return "needs a reset, says the driver"
    return "has memory rows that could not be remapped" if gpu.remap_failed else None


def name_xid(code: int) -> str:
    return f"Xid {code} ({_XID_MEANINGS[code]})" if code in _XID_MEANINGS else f"Xid {code}"


def name_throttle(gpu: GpuSample) -> str:
    reasons = [reason for reason in gpu.throttle or () if reason is not Throttle.POWER_CAP]
    if len(reasons) > 1:  # the driver sets the vague reason along with the exact one
        reasons = [reason for reason in reasons if reason is not Throttle.HARDWARE]
    return ", ".join(reasons)


def _has_tried_a_gpu(rank: RankSample) -> bool:
    messages = (rank.failure.message, *rank.failure.causes) if rank.failure else ()
    return rank.cuda or bool(rank.gpu_uuids) or any(map(_GPU_WORDS.search, messages))


def gpus_of(ranks: Sequence[RankSample], gpus: Iterable[GpuSample]) -> tuple[GpuSample, ...]:
    """Returns the GPUs that these ranks use.

    While none is known, all; unless they train on the CPU.
    """
    uuids = {uuid for rank in ranks for uuid in rank.gpu_uuids}
    unknown = not uuids and not (ranks and all(r.steps and not _has_tried_a_gpu(r) for r in ranks))
    pids = set() if uuids else {rank.pid for rank in ranks}
    # A driver that blocked before it listed its GPUs concerns every rank.
    return tuple(
        gpu
        for gpu in gpus
        if unknown
        or gpu.is_one_of(uuids)
        or pids.intersection(gpu.pids or ())
        or (gpu.unresponsive and not gpu.uuid)
    )


def gpus_used(ranks: Sequence[RankSample], gpus: Iterable[GpuSample]) -> tuple[GpuSample, ...]:
    """Returns those of `gpus_of`, if anything shows that the job has used a GPU or has tried to."""
    used = any(map(_has_tried_a_gpu, ranks))
    pids = {rank.pid for rank in ranks}
    return tuple(g for g in gpus_of(ranks, gpus) if used or pids.intersection(g.pids or ()))


def ranks_on(gpu: GpuSample, ranks: Iterable[RankSample]) -> tuple[int, ...]:
    """Ranks often leave a stray context on GPU 0, so a GPU belongs to those with fewest others."""
    users = [rank for rank in ranks if rank.gpu_uuids and gpu.is_one_of(rank.gpu_uuids)]
    fewest = min((len(rank.gpu_uuids) for rank in users), default=0)
    return tuple(rank.rank for rank in users if len(rank.gpu_uuids) == fewest)


def name_gpu(gpu: GpuSample, ranks: Sequence[RankSample]) -> str:
    owners = ranks_on(gpu, ranks)
    if len(owners) != 1:
        return f"{label(gpu)} ({name_ranks(owners)})" if owners else label(gpu)
    several = any(rank.rank == owners[0] and len(rank.gpu_uuids) > 1 for rank in ranks)
    return f"rank {owners[0]}'s GPU" + (f" {gpu.index}" if several else "")


BROKEN, FAULTED, HOT, THROTTLED = range(4)  # strongest evidence first


@dataclass(frozen=True, slots=True)
class _GpuEvidence:
    kind: int
    gpu: GpuSample
    owners: tuple[int, ...]
    clause: str


def explain(verdict: Verdict, snapshot: Snapshot) -> Verdict:
    gpus = gpus_of(snapshot.ranks, snapshot.gpus)
    by_node = defaultdict(list)
    for rank in snapshot.ranks:
        by_node[rank.node].append(rank)
    troubles = [found for gpu in gpus if (found := _examine(gpu, verdict, by_node[gpu.node]))]
    silent = any(gpu.unresponsive for gpu in gpus)
    if not troubles and not silent:
        return verdict
    if troubles and verdict.cause == Cause.COLLECTIVE_NEVER_ENDS and not verdict.culprits:
        verdict = _suspect(verdict, troubles)
    named = {*verdict.culprits, *verdict.suspects}
    troubles.sort(key=lambda evidence: (evidence.kind, named.isdisjoint(evidence.owners)))
    clauses = [f"{name_gpu(f.gpu, snapshot.ranks)} {f.clause}" for f in troubles[:MAX_GPUS_SHOWN]]
    if rest := troubles[MAX_GPUS_SHOWN:]:
        clauses.append(f"trouble on {count(len(rest), 'more GPU')}")
    if silent:
        clauses.append("the GPU driver has stopped answering")
    wedged = "The GPU driver is likely wedged: look for Xids in `dmesg`."
    advice = _advise(troubles[0], verdict) if troubles else wedged
    return replace(verdict, gpu="; ".join(clauses), advice=f"{verdict.advice} {advice}".strip())


def _examine(gpu: GpuSample, verdict: Verdict, ranks: Sequence[RankSample]) -> _GpuEvidence | None:
    window_s = verdict.stalled_s + BEFORE_STALL_S
    xids = [x for x in gpu.xids if x.age_s <= window_s and x.code not in SILENT_XIDS]
    clauses: dict[int, str] = {}
    if damage := damage_of(gpu):
        clauses[BROKEN] = damage
    elif xids:
        clauses[FAULTED] = f"reported {name_xid(xids[0].code)} {xids[0].age_s:.0f} s ago"
    points = (*gpu.history, GpuPoint(0.0, gpu.temperature_c, gpu.clock_mhz, gpu.throttled))
    throttling = _throttling(points, verdict, window_s)
    if heat := _heat(gpu, points, window_s):
        clauses[HOT] = heat
    if throttling:
        reason = name_throttle(gpu)
        clauses[THROTTLED] = f"{throttling} ({reason})" if reason and not heat else throttling
    if not clauses:
        return None
    return _GpuEvidence(min(clauses), gpu, ranks_on(gpu, ranks), " and ".join(clauses.values()))


def _heat(gpu: GpuSample, points: Sequence[GpuPoint], window_s: float) -> str | None:
    """Reads the history, since a GPU that has stalled is already cooling."""
    readings = [(p.temperature_c, p.age_s) for p in points if p.temperature_c is not None]
    peak, peak_age = max(((c, age) for c, age in readings if age <= window_s), default=(0, 0.0))
    if peak >= limit_c(gpu) or (peak and gpu.throttled and is_hot(gpu)):
        low = min(c for c, age in readings if peak_age <= age <= peak_age + TEMPERATURE_RISE_S)
        return f"rose from {low} to {peak} °C" if peak - low >= 5 else f"was at {peak} °C"
    memory = gpu.memory_temperature_c
    if memory and gpu.memory_max_c and memory >= gpu.memory_max_c:
        return f"had its memory at {memory} °C"
    return None


def _throttling(points: Sequence[GpuPoint], verdict: Verdict, window_s: float) -> str | None:
    ages = [point.age_s for point in points if point.throttled]
    if not ages or ages[-1] > window_s:
        return None
    began = ages[-1]
    for point in reversed(points):
        if point.throttled:
            began = point.age_s
        elif point.age_s - began > 10:  # throttling flickers, so a short break does not end it
            break
    before_s = began - max(verdict.stalled_s, ages[-1])
    if before_s >= 2:
        end = "crash" if verdict.tier is Tier.CRASH else "stall"
        return f"had been throttling for {duration(before_s)} before the {end}"
    return "is throttling" if points[-1].throttled else None


def _suspect(verdict: Verdict, troubles: Sequence[_GpuEvidence]) -> Verdict:
    """All ranks sit in one collective, so only their GPUs tell them apart."""
    strongest = min(evidence.kind for evidence in troubles)
    owners = {
        rank for evidence in troubles if evidence.kind == strongest for rank in evidence.owners
    }
    involved = {*verdict.waiting, *verdict.suspects}
    suspects = owners & involved if involved else owners
    if strongest == THROTTLED or not suspects or suspects == involved:
        return verdict
    waiting = tuple(sorted(involved - suspects))
    return replace(verdict, suspects=tuple(sorted(suspects)), waiting=waiting)


def _advise(evidence: _GpuEvidence, verdict: Verdict) -> str:
    name = label(evidence.gpu)
    if evidence.kind == BROKEN:
        return f"{name} likely has a hardware fault: reset it, or move the job to another node."
    if evidence.kind == FAULTED:
        if any(xid.code in APPLICATION_XIDS for xid in evidence.gpu.xids):
            return f"The Xid on {name} likely comes from a kernel's bug: try compute-sanitizer."
        return f"If the Xid on {name} comes back, the card is likely at fault."
    if verdict.cause == Cause.GPU_OVERHEATED:
        return ""  # its own advice is about cooling
    hot = evidence.kind == HOT
    cause, check = ("Heat", "cooling") if hot else ("Throttling", "cooling and power")
    if _on_device(verdict, evidence):
        return f"{cause} is a likely cause: check the {check} of {name}."
    return f"Check the {check} of {name} too."


def _on_device(verdict: Verdict, evidence: _GpuEvidence) -> bool:
    """Heat does not explain a mismatch, a slow loader, or the trouble of another GPU's rank."""
    named = {*verdict.culprits, *verdict.suspects}
    if named and evidence.owners and named.isdisjoint(evidence.owners):
        return False
    message = verdict.exception.message if verdict.exception else ""
    return verdict.tier is Tier.STUCK or bool(_DEVICE_ERROR.search(message))
