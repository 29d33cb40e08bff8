"""Writes one rank's state, on a thread of its own, and records how each save ended."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from _thread import allocate_lock, start_new_thread
from types import FrameType
from typing import Any, Callable

from .. import frames
from . import rescue_file, restore
from .models import RescueError, torch
from .rescue_file import RescueFile
from .state import Boundary, TrainingState

SAVE_TIMEOUT_S = 60.0


class RankSaver:
    """One save at a time. `lock` is held throughout, and an update of the weights must take it."""

    def __init__(self, changed: Callable[[], None], unsound: Callable[[], str | None]) -> None:
        self._changed, self._unsound = changed, unsound
        self.lock = allocate_lock()
        self.outcomes: collections.deque[dict[str, Any]] = collections.deque(maxlen=8)
        self.answered = self._count = 0
        self.busy = False
        self.stream: Any = None  # on CUDA: one that does not wait for the training stream

    def note(
        self, kind: str, path: str, step: int | None, reason: str = "", took_s: float = 0
    ) -> None:
        self._count += 1
        words = {"path": frames.text(path, 1000), "reason": frames.text(reason, 1500)}
        self.outcomes.append(
            {"number": self._count, "kind": kind, "step": step, "took_s": took_s, **words}
        )

    def start(self, save: Save) -> bool:
        """False if another save is under way."""
        if not self.lock.acquire(False):
            return False
        self.busy = True
        try:
            start_new_thread(self._run, (save,))
        except RuntimeError:  # at exit, or at the limit of threads
            self._run(save)
        return True

    def wait(self, limit_s: float = SAVE_TIMEOUT_S) -> bool:
        if done := self.lock.acquire(timeout=limit_s):
            self.lock.release()
        return done

    def _run(self, save: Save) -> None:
        began, path = time.monotonic(), save.file.path
        try:
            self._changed()
            if save.state.step == save.state.first_step:
                self.note("kept", path, save.state.step, "no step has been taken since the start")
                return
            if why := self._unsound():
                raise RescueError(f"{why}; an earlier rescue is kept")
            with torch().cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
                kind, step = save.write()
            self.note(kind, path, step, took_s=time.monotonic() - began)
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            reason = str(error) if isinstance(error, RescueError) else repr(cause)
            if isinstance(cause, OSError) and not isinstance(error, RescueError):
                reason = f"can't write to {os.path.dirname(path)} ({cause.strerror})"
            self.note("failed", path, save.state.step, reason)
        finally:
            self.answered, self.busy = max(self.answered, save.request), False
            self._changed()
            self.lock.release()


class Save:
    """`stack` is the training thread's. A rescue younger than `fresh_s` makes this one needless."""

    def __init__(
        self,
        state: TrainingState,
        file: RescueFile,
        rank: int,
        stack: list[FrameType],
        request: int = 0,
        fresh_s: float = 0.0,
    ) -> None:
        self.state, self.file, self.request = state, file, request
        self._rank, self._stack, self._fresh_s = rank, stack, fresh_s

    def write(self) -> tuple[str, int]:
        """`saved` and its step; or `kept`, and the step of a rescue that is at least as good."""
        state, file = self.state, self.file
        stack, self._stack = self._stack, []
        boundary = state.last_whole_step(stack)
        state.check_unchanged(boundary)
        with file.locked(0 if self._fresh_s else SAVE_TIMEOUT_S) as locked:
            if not locked and self._fresh_s:
                return "kept", boundary.step
            if not locked:
                raise RescueError("another rank is still writing its own")
            if (better := self._better(boundary)) is not None:
                return "kept", better
            contents = {
                "format": rescue_file.FORMAT,
                "step": boundary.step,
                **state.state_dicts(boundary),
            }
            with file.draft(contents, self._rank) as written:
                state.check_unchanged(boundary)
                rescue_file.check_finite(written, state.learnt())
                if (better := self._better(boundary)) and better > boundary.step:
                    raise RescueError(f"another node has just saved step {better}")
        return "saved", boundary.step

    def _better(self, boundary: Boundary) -> int | None:
        found = self.file.read()
        if found is None:
            return None
        existing, comment = found
        if reason := self.file.foreign(comment) or restore.unfit(
            existing, self.state.objects(), self.file.path
        ):
            raise RescueError(reason)
        step: int = existing["step"]
        # DDP makes rank 0's buffers everyone's, so the lowest rank's are the true ones.
        truer = self.state.has_buffers and self._rank < comment.get("rank", 0)
        fresh = time.time() - os.stat(self.file.path).st_mtime < self._fresh_s
        return (
            step if fresh or step > boundary.step or (step == boundary.step and not truer) else None
        )
