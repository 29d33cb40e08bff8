"""What can't be seen of this job, said loudly."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ddpwatch import text
from ddpwatch.model import Notice, RankSample

SILENT_PROBE_S = 10.0
RECORDER_SINCE = (2, 8)


def never_reported(ranks: Sequence[int]) -> Notice:
    message = (
        f"{text.name_ranks(ranks)} never reported, or no longer can, so hangs there are NOT"
        " detected. Python's -I, -E and -S skip the probe, as does a wrapper that overwrites"
        " PYTHONPATH: append to it instead"
    )
    return Notice("probe_missing", "warning", message)


def find(
    ranks: Sequence[RankSample], versions: Mapping[str, str], *, clash: bool
) -> Iterator[Notice]:
    if silent := [
        r.rank for r in ranks if r.alive and not r.reporting and r.idle_s >= SILENT_PROBE_S
    ]:
        yield never_reported(silent)
    version = re.match(r"(\d+)\.(\d+)", versions.get("torch", ""))
    if version and (int(version[1]), int(version[2])) < RECORDER_SINCE:
        message = (
            f"torch {versions['torch']} records no gloo collectives (2.8 does) and, before 2.6,"
            " none of NCCL's: without them only optimizer steps are progress, and no deadlock is"
            " proved"
        )
        yield Notice("torch_limited", "warning", message)
    elif (
        any(r.distributed and r.collectives is None and (r.steps or 0) >= 10 for r in ranks)
        and len(ranks) > 1
    ):
        message = (
            "the Flight Recorder shows no collectives, so no deadlock can be proved: the backend is"
            " neither gloo nor NCCL, or TORCH_FR_BUFFER_SIZE is 0"
        )
        yield Notice("torch_limited", "warning", message)
    if clash:
        message = (
            "two processes claim the same rank, so hangs are NOT detected: give each training job a"
            " ddpwatch of its own"
        )
        yield Notice("ranks_ambiguous", "warning", message)
