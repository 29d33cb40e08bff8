"""What a run has saved, how much work is at risk, and what each restart does again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from ddpwatch import masking, text
from ddpwatch.model import CheckpointUse, Event, EventName, WorkAtRisk

CLOCK_SKEW_S = 2.0  # between this machine and a file server
MAX_SAVES = 64


class Remedy(Enum):
    """What would make a restart go on from where the last attempt was."""

    ADD_RESUME = auto()
    PASS_ARGUMENTS = auto()  # --restart-args did not reach the script
    CHECK_ARGUMENTS = auto()
    NONE = auto()  # the script has `resumable` or `resume` already


_ADVICE = {
    Remedy.PASS_ARGUMENTS: "--restart-args did not reach the script; have the command pass its"
    ' own arguments on, as with "$@"',
    Remedy.CHECK_ARGUMENTS: "Check that --restart-args makes the script resume",
    Remedy.NONE: "The last attempt left no snapshot that this one could load",
}


@dataclass
class _AttemptWork:
    started_at: float = 0.0
    progress: int = 0
    first: tuple[float, int] | None = None  # when progress was first seen, and how much
    last_at: float = 0.0
    saves: list[CheckpointUse] = field(default_factory=list)  # oldest first
    rescue: CheckpointUse | None = None
    snapshot: int = 0  # the progress by the last snapshot that a restart would load

    def time_of(self, steps: int) -> float:
        """Goes by the mean pace, which is too slow for any steps that came before a pause."""
        if self.first is None:
            return 0.0
        began, then = self.first
        step_s = (self.last_at - began) / max(1, self.progress - then)
        return min(steps * step_s, max(0.0, self.last_at - self.started_at))


class CheckpointHistory:
    """Told of one node's ranks, with times on the wall clock. It outlives each attempt."""

    def __init__(self) -> None:
        self._now = _AttemptWork()
        self._before = _AttemptWork()
        self._earlier: list[CheckpointUse] = []  # the saves of all earlier attempts
        self._began: float | None = None
        self.unresolved = False  # it is not yet known whether this attempt has resumed
        self.redone_s = 0.0
        self.deleted: set[str] = set()  # of `paths`

    def paths(self) -> set[str]:
        return {save.path for save in (*self._earlier, *self._now.saves)}

    def _existing(self, saves: list[CheckpointUse]) -> list[CheckpointUse]:
        return [save for save in saves if save.path not in self.deleted]

    def saves_and_progress(self) -> tuple[list[CheckpointUse], int]:
        return self._existing(self._now.saves), self._now.progress

    def note_snapshot(self, progress: int) -> None:
        self._now.snapshot = progress

    def note_rescue(self, rescue: CheckpointUse) -> None:
        self._now.rescue = rescue

    def begin_attempt(self, now: float) -> None:
        self._began = self._began or now
        if self._now.progress:  # one that never trained has lost nothing, and changes nothing
            self._earlier = self._existing([*self._earlier, *self._now.saves])[-MAX_SAVES:]
            self._before = self._now
            self.unresolved = True
        self._now = _AttemptWork(started_at=now)

    @property
    def paths_at_risk(self) -> list[str]:
        return [save.path for save in self._earlier[-8:]] if self.unresolved else []

    def update(self, now: float, progress: int, saves: Iterable[CheckpointUse]) -> None:
        work = self._now
        if progress > work.progress:
            work.progress = progress
            work.last_at = now
            work.first = work.first or (now, progress)
        # What is saved before any step, such as a dataset's cache, is no checkpoint.
        if new := {save.at: save for save in saves if save.progress and save not in work.saves}:
            known = {save.at: save for save in work.saves} | new  # a renamed one has its old time
            work.saves = [known[at] for at in sorted(known)[-MAX_SAVES:]]

    def at_risk(self, now: float, *, rescuable: bool = False) -> WorkAtRisk | None:
        work = self._now
        saves = [*self._existing(work.saves), *filter(None, [work.rescue])]
        saves.sort(key=lambda save: save.at)
        last = next(reversed(saves or self._existing(self._earlier)), None)
        saved = saves[-1].progress if saves else 0
        rescuable = rescuable and work.snapshot > saved
        steps = max(0, work.progress - max(saved, work.snapshot))
        if not work.progress:
            return None
        age_s = round(max(0.0, now - last.at), 3) if last else None
        path = masking.redact(last.path) if last else None
        return WorkAtRisk(steps, round(work.time_of(steps), 3), path, age_s, rescuable)

    def resolve(
        self, loads: Iterable[CheckpointUse], remedy: Remedy = Remedy.ADD_RESUME, *, restored: bool
    ) -> Event | None:
        """Call it once an attempt trains. `restored` means that its optimizer has resumed."""
        self.unresolved = False
        before = self._before
        # A script may rename its file after saving it, so any that is new enough counts.
        since = (self._earlier[0].at if self._earlier else self._began or 0) - CLOCK_SKEW_S
        saved = {save.path for save in self._earlier}
        own = [load for load in loads if load.path in saved or load.at >= since]
        kept = [
            save.progress
            for save in before.saves
            if any(load.path == save.path for load in own)
            or (
                not saved & {load.path for load in own}
                and any(save.at <= load.at + CLOCK_SKEW_S for load in own)
            )
            or (restored and not own)
        ]
        unknown = not before.saves and (own or restored) and not self._earlier
        steps = 0 if unknown else max(0, before.progress - max(kept, default=0))
        self.redone_s += before.time_of(steps)
        if own or restored:
            return None
        path = masking.redact(self._earlier[-1].path) if self._earlier else None
        again = f"{text.count(steps, 'step')} will be done again"
        if path:
            news = f"this attempt has not loaded {path}, which the last one saved: {again}"
            usual = "If the script resumes by a flag, give that in --restart-args"
        else:
            news = f"this attempt starts from scratch, and {again}: no checkpoint was seen"
            usual = "Put ddpwatch.resumable() around the loop, or save and load checkpoints"
        message = f"{news}. {_ADVICE.get(remedy, usual)}"
        return Event(EventName.RESTART_FROM_SCRATCH, message, {"path": path})

    def resolve_by_rescue(self, steps_lost: int) -> None:
        self.unresolved = False
        self.redone_s += self._before.time_of(min(max(0, steps_lost), self._before.progress))
