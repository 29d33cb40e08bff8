"""What the parts of the probe share about their process, and which thread may write it."""

from __future__ import annotations

import errno
import math

# Bound now: gevent and eventlet later replace these in their modules with greenlets' own.
from _thread import RLock, get_ident
from typing import Callable, TypeVar

from . import frames, interruptions, torch_api
from .hooks.ending import Ending
from .hooks.graphs import Graphs
from .identity import RankIdentity
from .mailbox import Mailbox
from .progress import Progress
from .recorder.reader import Recorder

T = TypeVar("T")


class ProbedProcess:
    """A forked child makes a new one. Any thread may read any of it."""

    def __init__(self, folder: str, graphs: Graphs, *, forked: bool) -> None:
        # These never change.
        self.folder = folder
        self.forked = forked
        self.main = get_ident()
        self.graphs = graphs
        self.mailbox = Mailbox(folder)
        self.identity = RankIdentity(self.main, forked, torch_api.is_torchrun())
        self.lock = RLock()

        # The script's threads write these.
        self.progress = Progress()
        self.ending = Ending()
        self.finalizing = False  # Python has begun to run its exit handlers
        self.is_held = False  # for a GPU to cool
        self.losses: list[str] = []  # from the hooks that this torch has no place for

        # The probe's thread writes these.
        self.own_ident = 0
        self.own_tid = 0
        self.is_rank = False
        self.hold_at = math.inf  # the step after which the watchdog wants this rank to wait

        # Whichever thread holds the lock writes these.
        self.recorder = Recorder(graphs)
        self.pauses = 0
        self.ended_at: float | None = None

        # Any thread writes this, and the last to do so wins.
        self.error: str | None = None

    @property
    def may_train(self) -> bool:
        """Says whether a forked child is more than a loader's worker or the like."""
        return bool(self.identity.claim or self.progress.steps)

    def unsound(self) -> str | None:
        """Says why the watchdog takes this job's weights for ruined, if it does."""
        return self.mailbox.request().get("unsound")

    def guarded(self, action: Callable[[], T], otherwise: T) -> T:
        """Keeps an error of ours for the next heartbeat, in place of raising it."""
        try:
            return action()
        except Exception as error:
            interruptions.pass_on(error)
            # A full disk is an error only under a sidecar; otherwise the watchdog moves the folder.
            full = getattr(error, "errno", None) == errno.ENOSPC and not self.mailbox.has_sidecar
            # The watchdog also makes the folder again, if somebody has deleted it.
            missing = error.filename if isinstance(error, FileNotFoundError) else ""
            if not full and not str(missing).startswith(self.folder):
                self.error = frames.text(repr(error))
            return otherwise
