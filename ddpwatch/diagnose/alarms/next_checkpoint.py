"""How much room the next checkpoint needs on one file system."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from ddpwatch.model.trends import SavedFile

BRIEF_S = 30.0  # for which others may take the room without an alarm
MAX_ROTATED = 10
_COUNTED = re.compile(r"(epoch|ep|step|iter\w*?|ckpt|checkpoint)[-_=.]?\d|(^|/)\d+($|[./])", re.I)


@dataclass(frozen=True, slots=True)
class Shortage:
    path: str  # of the last checkpoint
    needed: int
    replaces: bool  # the next will have the same name


def _is_numbered(file: SavedFile) -> bool:
    """Says whether its name says that the next will have another."""
    name = "/".join(file.path.split("/")[-2:])
    numbers = [int(digits) for digits in re.findall(r"\d{1,12}", name)]
    by_step = file.progress >= 10 and any(0 <= file.progress - n <= 1 for n in numbers)
    return by_step or bool(_COUNTED.search(name))


def may_yet_rotate(files: Sequence[SavedFile], grown: int) -> bool:
    """Says whether the growth is only a few checkpoints, which the script may yet delete."""
    kept = {file.path: file for file in files if file.size}.values()
    few = len({file.progress for file in kept}) <= MAX_ROTATED
    return few and sum(file.size for file in kept) >= grown / 2


class NextCheckpoint:
    """Give it only readings that were taken between saves."""

    def __init__(self) -> None:
        self._room: deque[tuple[float, int]] = deque()  # free bytes plus those of the checkpoints
        self._rotation: tuple[SavedFile, int] | None = None  # the last save, and the room after it

    def shortage(self, now: float, free: int, files: Sequence[SavedFile]) -> Shortage | None:
        """`files` are the recent saves, oldest first."""
        kept = sum({file.path: file.size for file in files}.values())
        self._room.append((now, free + kept))
        while len(self._room) > 1 and self._room[1][0] < now - BRIEF_S:
            self._room.popleft()
        if not files:
            return None
        if self._rotation is None or self._rotation[0] != files[-1]:
            self._rotation = files[-1], free
        most_free = max(room for _, room in self._room) - kept
        for shortage, rotates in _needs(files):
            # If one was replaced in so little room, the script deletes before it writes.
            deletes_first = rotates and self._rotation[1] < shortage.needed
            if most_free < shortage.needed and not deletes_first:
                return shortage
        return None


def _needs(files: Sequence[SavedFile]) -> list[tuple[Shortage, bool]]:
    """Says what the next checkpoint of each kind needs, and whether old ones are deleted."""
    series: dict[str, list[SavedFile]] = {}
    for file in files:
        series.setdefault(re.sub(r"\d+", "", file.path), []).append(file)
    added: Counter[int] = Counter()  # by progress, since one checkpoint may be several files
    found: dict[int, tuple[SavedFile, bool, bool]] = {}
    for saves in series.values():
        progress = saves[-1].progress
        latest = {file.path: file for file in saves if file.progress == progress}
        earlier = [file for file in saves if file.progress != progress]
        largest = max(latest.values(), key=lambda file: file.size)
        replaces = (
            any(file.path == largest.path for file in earlier)
            if earlier
            else not _is_numbered(largest)
        )
        if replaces:  # the old file goes as soon as the new one is begun, or is whole
            needed = largest.size * largest.renamed
        else:
            needed = sum(file.size for file in latest.values())
        added[progress] += needed
        if needed and (progress not in found or largest.size > found[progress][0].size):
            found[progress] = largest, replaces, any(not file.size for file in earlier)
    return [
        (Shortage(file.path, added[progress], replaces), rotates)
        for progress, (file, replaces, rotates) in found.items()
    ]
