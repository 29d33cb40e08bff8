"""Errors that a script has only with several processes, told by their structure."""

import re
from collections.abc import Sequence

from ddpwatch.diagnose.errors import chain, file_state
from ddpwatch.diagnose.errors.pattern import ErrorPattern
from ddpwatch.model import Cause, Failure, Retry

_CACHE = re.compile(
    r"/\.cache/|/\.triton/|torchinductor_|/torch_extensions/|/huggingface/(hub|modules|datasets)/"
    r"|transformers_modules|/triton/runtime/cache\.py|/_inductor/codecache\.py|/torch/hub\.py"
    r"|/dynamic_module_utils\.py|/torchvision/datasets/utils\.py"
)
_HALF_WRITTEN = re.compile(
    r"^(FileNotFoundError|FileExistsError|JSONDecodeError|EOFError|UnpicklingError|BadZipFile)\b"
    r"|Directory not empty|file too short|Stale file handle|Text file busy"
    r"|File not found or corrupted|No module named '?transformers_modules"
)
_REMOVES = re.compile(r"\b(rmtree|remove|unlink|rmdir|rename|replace|move)\b")
_ONE_RANK = "on one rank only, with dist.barrier() after it"


def _kind(cause: Cause, retry: Retry, advice: str) -> ErrorPattern:
    return ErrorPattern(cause, "", retry, advice)


def _in_cache(failure: Failure) -> ErrorPattern | None:
    path = failure.file.path if failure.file else ""
    for error in chain.errors_in(failure):
        places = f"{error.message} {error.calls} {path}"
        if _HALF_WRITTEN.search(error.message) and _CACHE.search(places):
            advice = (
                "this file is in a cache that the ranks share, and another may have been writing"
                f" it. Fill the cache {_ONE_RANK}, or give each rank its own, as with"
                " TRITON_CACHE_DIR or TORCHINDUCTOR_CACHE_DIR. If it fails again, delete the entry."
            )
            return _kind(Cause.CACHE_RACE, Retry.YES, advice)
    return None


def _made_twice(failure: Failure) -> ErrorPattern | None:
    file = failure.file
    if failure.type != "FileExistsError" or file is None:
        return None
    if file.changed_since_start:
        advice = (
            f"{file_state.name(file)} was made during this attempt, so another rank was first. Pass"
            f" exist_ok=True, or make it {_ONE_RANK}."
        )
        return _kind(Cause.FILE_RACE, Retry.NO, advice)
    advice = f"{file_state.name(file)} existed already. Pass exist_ok=True, or use a new name."
    return _kind(Cause.EXCEPTION, Retry.NO, advice)


def _missing(failure: Failure, others: Sequence[Failure | None]) -> ErrorPattern | None:
    """`others` has the failure of each other rank, or None for one that has not failed."""
    file = failure.file
    if file is None or not file.was_missing:
        return None
    path = file_state.name(file)
    if file.exists_now:
        advice = (
            f"{path} appeared only after this rank had looked for it. Put a dist.barrier() between"
            " the rank that writes it and those that read it."
        )
        return _kind(Cause.FILE_RACE, Retry.MAYBE, advice)
    paths = {other.file.path for other in others if other and other.file}
    if file.lookalike or (paths - {file.path} and all(_alike(file.path, p) for p in paths)):
        beside = f", but {file_state.shown(file.lookalike)} does" if file.lookalike else ""
        advice = (
            f"{path} does not exist{beside}, so the path differs by rank, as when each rank puts"
            f" its own time or number in it. Choose it on rank 0, and share it with"
            " dist.broadcast_object_list()."
        )
        return _kind(Cause.PATH_DIFFERS, Retry.NO, advice)
    if None not in others:
        return None
    if any(_REMOVES.search(f"{f.function} {f.code}") for f in failure.frames[:1]):
        advice = f"{path} was gone, and only some ranks failed to find it. Move or delete it"
        return _kind(Cause.FILE_RACE, Retry.MAYBE, f"{advice} {_ONE_RANK}.")
    advice = (
        f"this rank did not find {path}, and others have not failed. If another rank makes it, put"
        " a dist.barrier() in between. Check that the path is the same on every rank, and on a disk"
        " that every node has."
    )
    return _kind(Cause.EXCEPTION, Retry.MAYBE, advice)


def _alike(one: str, other: str) -> bool:
    return re.sub(r"\d+", "0", one) == re.sub(r"\d+", "0", other)


def kind_of(failure: Failure, others: Sequence[Failure | None]) -> ErrorPattern | None:
    if not others:
        return None
    return _in_cache(failure) or _made_twice(failure) or _missing(failure, others)
