"""Warnings about what ddpwatch can't observe in this job, and so can't detect."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ddpwatch import masking, text
from ddpwatch.model import Event, EventName, GpuSample, RankSample
from ddpwatch.probe.protocol import VERSION
from ddpwatch.probe.torch_api import NEWEST_TESTED

SILENT_PROBE_S = 10.0
RECORDER_SINCE = (2, 8)
STEPS_TO_COMMUNICATE = 3
_CONSEQUENCE = (
    "no deadlock is proved and no rank is blamed for a wait, and a hang is ended only by torch's"
    " own timeout or --hang-timeout"
)


def never_reported(ranks: Sequence[int], full: str | None = None) -> Event:
    """`full` is the probes' folder, if it has no room."""
    why = (
        f"There is no room in {full}: free some, or set TMPDIR to a folder that has"
        if full
        else "Python's -I, -E and -S skip the probe, as does a wrapper that overwrites"
        " PYTHONPATH: append to it instead"
    )
    message = (
        f"{text.name_ranks(ranks)} never reported, or no longer can, so hangs there are NOT"
        f" detected. {why}"
    )
    return Event(EventName.PROBE_MISSING, message)


def out_of_reach(reason: str, remedy: str) -> Event:
    message = f"{reason}, so a hang may go unseen, and is NOT ended. {remedy}"
    return Event(EventName.PROBE_MISSING, message)


def of_probe(version: int, losses: Sequence[str]) -> Event | None:
    """`losses` come from the hooks for which the rank's torch has no place."""
    if version != VERSION:
        message = (
            "the trainer's probe is from another release of ddpwatch, so some faults may be missed."
            " Run `ddpwatch install-probe` from the same image as the sidecar"
        )
        return Event(EventName.PROBE_ERROR, message)
    if not losses:
        return None
    lost = text.printable("; ".join(losses))
    message = f"this torch lacks a function that ddpwatch relies on, so {lost}. Upgrade ddpwatch"
    return Event(EventName.TORCH_LIMITED, message)


def no_store() -> Event:
    message = (
        "the ranks meet at no TCP address, so the other tasks' watchdogs can't be found, and a"
        " hang is NOT ended. Give them all one --store HOST:PORT, on rank 0's host"
    )
    return Event(EventName.NODE_UNWATCHED, message)


def _torch_limit(ranks: Sequence[RankSample], torch: str) -> str | None:
    found = re.match(r"(\d+)\.(\d+)", torch)
    release = (int(found[1]), int(found[2])) if found else RECORDER_SINCE
    if release < RECORDER_SINCE:
        return (
            f"torch {torch} records no gloo collectives (2.8 does) and, before 2.6, none of NCCL's:"
            " without them only optimizer steps are progress, and no deadlock is proved"
        )
    joined = [rank for rank in ranks if rank.world and rank.world.size > 1]
    untested = f"torch {torch} is newer than any that ddpwatch was tested on, and "
    if why := next((why for rank in joined for why in rank.unread), None):
        preface = untested if release > NEWEST_TESTED else ""
        return f"{preface}{masking.redact(why)}. So {_CONSEQUENCE}"
    unseen = (r.collectives is None and (r.steps or 0) >= STEPS_TO_COMMUNICATE for r in joined)
    if release > NEWEST_TESTED and any(unseen):
        return (
            f"{untested}its recorder has shown no collective, though training is under way. If the"
            f" ranks do communicate, {_CONSEQUENCE}. Upgrade ddpwatch"
        )
    return None


def unread_gpus(ranks: Sequence[RankSample], gpus: Sequence[GpuSample]) -> Event | None:
    """Call it once the first readings are in. A driver that blocks has an alarm of its own."""
    read = [gpu for gpu in gpus if gpu.memory_utilization is not None]
    unread = [
        rank.rank
        for rank in ranks
        if rank.cuda and (rank.gpu_uuids or not gpus)
        if not any(gpu.is_one_of(rank.gpu_uuids) for gpu in read)
    ]
    if not unread or any(gpu.unresponsive or gpu.lost for gpu in gpus):
        return None
    message = (
        f"there are no readings of the load on the GPUs of {text.name_ranks(unread)}, so a long"
        " kernel can't be told from a hang: a wait for a GPU is ended only by a mismatch, torch's"
        " own timeout or --hang-timeout"
    )
    return Event(EventName.GPU_UNWATCHED, message)


def find(
    ranks: Sequence[RankSample],
    versions: Mapping[str, str],
    *,
    clash: bool,
    full: str | None = None,
) -> Iterator[Event]:
    silent = [r.rank for r in ranks if r.alive and not r.reporting and r.idle_s >= SILENT_PROBE_S]
    if silent:
        yield never_reported(silent, full)
    if limit := _torch_limit(ranks, versions.get("torch", "")):
        yield Event(EventName.TORCH_LIMITED, limit)
    if clash:
        message = (
            "two processes claim the same rank, so hangs are NOT detected: give each training job a"
            " ddpwatch of its own"
        )
        yield Event(EventName.RANKS_AMBIGUOUS, message)
