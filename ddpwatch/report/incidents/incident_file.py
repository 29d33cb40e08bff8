"""Incidents: masking the secrets in them, and reading them back from files of any origin."""

import gc
import json
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ddpwatch import masking, text
from ddpwatch.model import (
    SCHEMA,
    Awaited,
    Failure,
    Frame,
    Incident,
    RankSample,
    Thread,
    decode,
    encode,
)
from ddpwatch.model.calls import CallHistory
from ddpwatch.model.failures import FailedFile

FILE = "incident.json"
STACKS = "stacks.txt"
PAGE = "report.html"
MAX_BYTES = 256 << 20
MAX_RANKS = 1 << 20
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


def _frames(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(replace(f, code=f.code and masking.redact(f.code)) for f in frames)


def _threads(threads: tuple[Thread, ...]) -> tuple[Thread, ...]:
    return tuple(
        replace(t, frames=_frames(t.frames), call=t.call and masking.redact(t.call))
        for t in threads
    )


def _file(file: FailedFile) -> FailedFile:
    lookalike = file.lookalike and masking.redact(file.lookalike)
    return replace(file, path=masking.redact(file.path), lookalike=lookalike)


def _failure(failure: Failure) -> Failure:
    return replace(
        failure,
        message=masking.redact(failure.message),
        frames=_frames(failure.frames),
        causes=tuple(map(masking.redact, failure.causes)),
        file=failure.file and _file(failure.file),
    )


def _awaited(awaited: Awaited | None) -> Awaited | None:
    return awaited and replace(
        awaited,
        name=masking.redact(awaited.name),
        mount=masking.redact(awaited.mount),
        dead_thread=(dead := awaited.dead_thread) and replace(dead, failure=_failure(dead.failure)),
    )


def _history(history: CallHistory) -> CallHistory:
    return replace(
        history, sites=tuple(replace(s, frames=_frames(s.frames)) for s in history.sites)
    )


def scrub(rank: RankSample) -> RankSample:
    """Mask secrets in source lines, messages, prompts and paths, before a verdict quotes them."""
    init = rank.init
    return replace(
        rank,
        threads=_threads(rank.threads),
        children=tuple(
            replace(child, threads=_threads(child.threads), awaited=_awaited(child.awaited))
            for child in rank.children
        ),
        awaited=_awaited(rank.awaited),
        init=init and replace(init, host=masking.redact(init.host), path=masking.redact(init.path)),
        failure=rank.failure and _failure(rank.failure),
        history=rank.history and _history(rank.history),
    )


def scrub_environment(variables: Mapping[str, str]) -> dict[str, str]:
    masked = masking.redact_command(
        [f"{name}={value}" for name, value in sorted(variables.items())]
    )
    return dict(entry.partition("=")[::2] for entry in masked)


def _escape_surrogates(value: object) -> object:
    if isinstance(value, dict):
        return {_escape_surrogates(key): _escape_surrogates(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_escape_surrogates(item) for item in value]
    return text.unicode(value) if isinstance(value, str) else value


def to_json(record: object) -> bytes:
    """Acts like `encode`, but escapes bytes that were not UTF-8, where `encode` raises."""
    try:
        return encode(record)
    except UnicodeEncodeError:
        return encode(_escape_surrogates(msgspec.to_builtins(record)))


@dataclass(frozen=True, slots=True)
class SchemaHeader:
    """The one field that every schema has, including those newer than this ddpwatch."""

    schema: int


def read(path: Path) -> bytes:
    """Returns the JSON of an incident in a schema that we know. Raises OSError or ValueError."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file; copy the incident to one")
    if status.st_size > MAX_BYTES:
        raise ValueError(
            f"it is too large ({status.st_size >> 20} MiB); no incident exceeds"
            f" {MAX_BYTES >> 20} MiB, so check that this is the right file"
        )
    with path.open("rb") as file:
        data = file.read(status.st_size)
    if not data:
        raise ValueError("it is empty; copy it again")
    if b"\0" in data[:4]:
        raise ValueError("it is not UTF-8 text; copy the original again, or save this as UTF-8")
    data = data.decode("utf-8-sig", "replace").encode()
    try:
        if _SURROGATE.search(data):  # how other programs save bytes that were not UTF-8
            data = to_json(json.loads(data))
        schema = decode(data, SchemaHeader).schema
    except (ValueError, RecursionError) as error:
        cut = data.lstrip().startswith(b"{") and (
            "truncated" in str(error) or not data.rstrip().endswith(b"}")
        )
        raise ValueError(
            "it is truncated; copy it again" if cut else f"it is not an {FILE} ({error})"
        ) from None
    if schema > SCHEMA:
        raise ValueError(
            f"it has schema {schema}, which is newer than {SCHEMA}; upgrade ddpwatch to read it"
        )
    if schema < 1:
        raise ValueError(f"it has schema {schema}, which no ddpwatch writes")
    return data


def _check_members(incident: Incident) -> None:
    """A few bytes can describe a group that is too large to list."""
    holders = (holder for rank in incident.ranks for holder in (*(rank.groups or ()), rank.call))
    for spans in {holder.spans for holder in holders if holder}:
        sane = all(span[2] and max(map(abs, span)) <= MAX_RANKS for span in spans)
        if not sane or sum(len(range(*span)) for span in spans) > MAX_RANKS:
            raise ValueError("a group has impossible members")


def parse(data: bytes) -> Incident:
    """Decodes what `read` returned. Raises ValueError."""
    gc.disable()  # collections would take most of the time, going over millions of new frames
    try:
        incident = decode(data, Incident)
        _check_members(incident)
    except ValueError as error:
        raise ValueError(f"it is damaged ({error}); copy it again") from None
    finally:
        gc.enable()
    return incident


def load(path: Path) -> Incident:
    """Raises OSError or ValueError."""
    return parse(read(path))
