"""Incident folders: written atomically, free of secrets, and bounded in number."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from ddpwatch import text
from ddpwatch.model import SCHEMA, Action, Frame, Incident, RankSample, Thread, decode, encode
from ddpwatch.report import console

MOST_REPORTS = 50  # incidents that ended nothing; the others are bounded by --max-restarts


def _frames(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(replace(f, code=f.code and text.redact(f.code)) for f in frames)


def _threads(threads: tuple[Thread, ...]) -> tuple[Thread, ...]:
    return tuple(
        replace(t, frames=_frames(t.frames), call=t.call and text.redact(t.call)) for t in threads
    )


def scrub(rank: RankSample) -> RankSample:
    """Mask secrets in source lines and exception messages, before a verdict can quote them."""
    failure = rank.failure
    return replace(
        rank,
        threads=_threads(rank.threads),
        children=tuple(replace(child, threads=_threads(child.threads)) for child in rank.children),
        failure=failure
        and replace(failure, message=text.redact(failure.message), frames=_frames(failure.frames)),
    )


def scrub_environment(variables: Mapping[str, str]) -> dict[str, str]:
    masked = text.redact_command([f"{name}={value}" for name, value in sorted(variables.items())])
    return dict(entry.partition("=")[::2] for entry in masked)


def load(path: Path) -> Incident:
    """Raises OSError or ValueError."""
    incident = decode(path.read_bytes(), Incident)
    if incident.schema > SCHEMA:
        raise ValueError(f"it has schema {incident.schema}; upgrade ddpwatch to read it")
    return incident


class Incidents:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._reports: dict[int, None] = {}

    @staticmethod
    def name(number: int) -> str:
        return f"incident-{number}"

    def save(self, number: int, incident: Incident) -> None:
        self._run.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self._run / self.name(number)
        folder.mkdir(exist_ok=True)
        verdict = incident.verdict
        # incident.json goes last, so that whoever sees it finds the rest.
        for name, data in (
            (
                "stacks.txt",
                console.stacks_text(incident.ranks, verdict.culprits or verdict.suspects).encode(),
            ),
            ("incident.json", msgspec.json.format(encode(incident), indent=1) + b"\n"),
        ):
            (folder / f".{name}").write_bytes(data)
            os.replace(folder / f".{name}", folder / name)
        self._reports.pop(number, None)
        if incident.action is Action.REPORT:
            self._reports[number] = None
        for old in list(self._reports)[:-MOST_REPORTS]:
            del self._reports[old]
            shutil.rmtree(self._run / self.name(old), ignore_errors=True)
