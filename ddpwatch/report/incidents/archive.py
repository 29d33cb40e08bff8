"""Incident folders: private, written atomically, and bounded in number and size."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ddpwatch.background import write_atomically
from ddpwatch.model import Action, Incident, RankSample, Thread
from ddpwatch.report import console
from ddpwatch.report.incidents import incident_file

MAX_REPORTS = 50  # incidents that left the job running
MAX_ENDINGS = 200  # incidents that ended an attempt
RUN_BYTES = 1 << 30
RANKS_BYTES = 160 << 20  # leaves room for spared ranks and GPUs in incident_file.MAX_BYTES
STACKS_BYTES = 16 << 20
MAX_INDENTED = 64  # ranks
MAX_SPARED = 16  # ranks at fault that are never trimmed
MAX_HISTORIES = 256  # GPUs whose whole history is kept
SHORT_HISTORY_POINTS = 8


def _trim_frames(thread: Thread, most: int) -> Thread:
    frames = thread.frames
    return replace(thread, frames=frames[:most] + frames[most:][-most:])


def _trimmed_versions(rank: RankSample) -> Iterator[RankSample]:
    """Ever smaller copies of the rank. What the diagnosis needs most is dropped last."""
    training = tuple(thread for thread in rank.threads if thread.training)
    rank = replace(rank, threads=training, children=())
    yield rank
    groups = rank.groups and tuple(
        replace(g, ops=g.ops and tuple(o for o in g.ops if not o.done or o is g.ops[-1]))
        for g in rank.groups
    )
    yield replace(rank, groups=groups)
    yield replace(rank, groups=groups, threads=tuple(_trim_frames(t, 6) for t in training))
    yield replace(rank, groups=None, threads=(), failure=None)


def _gpus(incident: Incident) -> Iterator[bytes]:
    """In a large job, the coolest unthrottled GPUs keep only the end of their history."""
    by_trouble = sorted(
        incident.gpus,
        key=lambda gpu: (
            any(point.throttled for point in gpu.history),
            max((point.temperature_c or 0 for point in gpu.history), default=0),
        ),
    )
    healthy = set(map(id, by_trouble[:-MAX_HISTORIES]))
    for gpu in incident.gpus:
        kept = gpu.history[-SHORT_HISTORY_POINTS:] if id(gpu) in healthy else gpu.history
        yield incident_file.to_json(replace(gpu, history=kept))


def _json_array(name: bytes, items: Iterable[bytes]) -> Iterator[bytes]:
    yield b',\n"%s":[' % name
    for index, item in enumerate(items):
        yield b",\n" if index else b"\n"
        yield item
    yield b"]"


def _json_pieces(incident: Incident) -> Iterator[bytes]:
    """Writes one rank at a time, so that the whole is never in memory."""
    verdict = incident.verdict
    spared = set((verdict.culprits or verdict.suspects)[:MAX_SPARED])
    trimmed = 0

    def ranks() -> Iterator[bytes]:
        nonlocal trimmed
        left = RANKS_BYTES
        for index, rank in enumerate(incident.ranks):
            share = left // (len(incident.ranks) - index)
            data = incident_file.to_json(rank)
            if len(data) > share and rank.rank not in spared:
                trimmed += 1
                for smaller in _trimmed_versions(rank):
                    if len(data := incident_file.to_json(smaller)) <= share:
                        break
            left -= min(len(data), share)
            yield data

    streamed = ("ranks", "gpus", "trimmed")
    head = {name: getattr(incident, name) for name in Incident.__slots__ if name not in streamed}
    yield incident_file.to_json(head).removesuffix(b"}")
    yield from _json_array(b"ranks", ranks())
    yield from _json_array(b"gpus", _gpus(incident))
    yield b',\n"trimmed":%d}\n' % trimmed


def _json(incident: Incident) -> Iterable[bytes]:
    pieces = _json_pieces(incident)
    if len(incident.ranks) > MAX_INDENTED:
        return pieces
    whole = b"".join(pieces)
    return [msgspec.json.format(whole, indent=1), b"\n"] if len(whole) < 4 << 20 else [whole]


def _stacks(ranks: Sequence[RankSample], first: Sequence[int]) -> Iterator[bytes]:
    size = 0
    for piece in console.stacks_pieces(ranks, first):
        if size > STACKS_BYTES:
            yield f"\nThe other ranks' stacks are in {incident_file.FILE}.\n".encode()
            return
        size += len(data := piece.encode())
        yield data


class Archive:
    """Writes a run's incident folders, and prunes old ones.

    It blocks on the disk and has no lock, so only the Saver's evidence thread calls it. No reader
    ever sees half a file.
    """

    def __init__(self, run: Path) -> None:
        self._run = run
        self._kept: dict[int, tuple[bool, int]] = {}  # whether it ended an attempt, and its size

    @staticmethod
    def name(number: int) -> str:
        return f"incident-{number}"

    def save(self, number: int, incident: Incident) -> None:
        """Raises OSError."""
        self._run.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self._run / self.name(number)
        folder.mkdir(mode=0o700, exist_ok=True)
        verdict = incident.verdict
        size = 0
        try:
            stacks = _stacks(incident.ranks, verdict.culprits or verdict.suspects)
            size += write_atomically(folder / incident_file.STACKS, stacks).st_size
            # incident.json is written last, so that a reader who sees it finds the stacks too.
            size += write_atomically(folder / incident_file.FILE, _json(incident)).st_size
        finally:
            self._kept[number] = incident.action is not Action.REPORT, size
            self._prune(number)

    def _prune(self, newest: int) -> None:
        """The newest stays. So does the first to end an attempt: it may have caused the rest."""
        reports = [number for number, (ended, _) in self._kept.items() if not ended]
        endings = [number for number, (ended, _) in self._kept.items() if ended][1:]
        surplus = {*reports[:-MAX_REPORTS], *endings[: 1 - MAX_ENDINGS]}
        total = sum(size for _, size in self._kept.values())
        for number in (*reports, *endings):
            if number != newest and (number in surplus or total > RUN_BYTES):
                total -= self._kept.pop(number)[1]
                shutil.rmtree(self._run / self.name(number), ignore_errors=True)
