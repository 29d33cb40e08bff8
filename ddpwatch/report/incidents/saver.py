"""Saves incidents off the loop's thread: the evidence under a deadline, and the page afterwards."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from ddpwatch import masking, text
from ddpwatch.background import TaskQueue
from ddpwatch.model import HELPER_ENVIRONMENT, Action, Incident
from ddpwatch.report.events.log import EventLog
from ddpwatch.report.incidents import incident_file
from ddpwatch.report.incidents.archive import Archive

SAVE_TIMEOUT_S = 5.0  # a dead mount may be why the job hangs
PAGE_TIMEOUT_S = 40.0
PAGE_DELAY_S = 0.2  # lets the signals that end the job go out before the page is drawn
DELETION_POLL_S = 1.0
MAX_QUEUED = 8
# With our own sys.path, since the working directory is the user's and may hide any module.
_DRAW = "import sys; sys.path[:] = sys.argv[2:]; from ddpwatch.page import main; main(sys.argv[1])"


def _reason(error: BaseException) -> str:
    return (isinstance(error, OSError) and error.strerror) or masking.redact(repr(error))


class Saver:
    """Saves incidents in the background.

    The Reporter calls `save` on the loop's thread, and waits SAVE_TIMEOUT_S at most. A second
    thread then draws the page and calls `on_saved`, even if the writes failed.
    """

    def __init__(
        self, run: Path, events: EventLog, on_saved: Callable[[Path, Incident], None]
    ) -> None:
        self._run = run
        self._events = events
        self._on_saved = on_saved
        self._archive = Archive(run)
        self._evidence = TaskQueue()
        self._pages = TaskQueue()
        self._last_page: Future[None] | None = None
        self._closing = threading.Event()
        self._drawing: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._watch_for_deletion, daemon=True).start()

    def save(self, number: int, incident: Incident) -> str | None:
        """Returns once the evidence is on disk, or else says why it is not."""
        folder = self._run / Archive.name(number)
        written: Future[None] = Future()
        if self._evidence.backlog < MAX_QUEUED:
            written = self._evidence.submit(lambda: self._archive.save(number, incident))
            wait([written], SAVE_TIMEOUT_S)
        self._last_page = self._pages.submit(lambda: self._finish(folder, incident, written))
        if not written.done():
            failure = f"no answer from the disk in {text.duration(SAVE_TIMEOUT_S)}"
        elif error := written.exception():
            failure = _reason(error)
        else:
            return None
        self._events.write_failed(f"can't write to {self._run} ({failure})")
        return failure

    def close(self) -> None:
        self._closing.set()
        if self._last_page:
            wait([self._last_page], SAVE_TIMEOUT_S + PAGE_TIMEOUT_S + 1)
        if self._drawing:
            self._drawing.kill()

    def _watch_for_deletion(self) -> None:
        """Compares inodes: any writer recreates a deleted folder, so it may exist again by now."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            with contextlib.suppress(FileNotFoundError):
                held = os.open(self._run, os.O_RDONLY)  # so that no other folder gets its inode
                stack.callback(os.close, held)
                while os.path.samestat(os.fstat(held), os.stat(self._run)):
                    if self._closing.wait(DELETION_POLL_S):
                        return
            problem = f"{self._run} was deleted or moved; what follows goes to a new folder there"
            self._events.write_failed(problem)

    def _finish(self, folder: Path, incident: Incident, written: Future[None]) -> None:
        if incident.action is not Action.REPORT:
            self._closing.wait(PAGE_DELAY_S)
        try:
            if wait([written], SAVE_TIMEOUT_S).done and not written.exception():
                self._draw(folder)
        except (OSError, subprocess.SubprocessError) as error:
            reason = _reason(error) if isinstance(error, OSError) else error
            self._events.write_failed(f"can't write {folder / incident_file.PAGE} ({reason})")
        self._on_saved(folder, incident)

    def _draw(self, folder: Path) -> None:
        """Draws the page in a process of its own, which shares neither our GIL nor our memory."""
        for _ in range(3):
            self._drawing = process = subprocess.Popen(
                [sys.executable, "-c", _DRAW, folder, *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={**os.environ, **HELPER_ENVIRONMENT, "PYTHONPATH": ""},  # with no probe
                start_new_session=True,
            )
            try:
                stderr = process.communicate(timeout=PAGE_TIMEOUT_S)[1].decode(errors="replace")
            except subprocess.TimeoutExpired:
                process.kill()
                stderr = f"it took over {text.duration(PAGE_TIMEOUT_S)}"
                break
            if process.returncode == 0:
                return
            # Retry only after a signal: from a scheduler, or from our own kill of the job's
            # processes, which a new child resembles for an instant.
            if process.returncode > 0:
                break
        with contextlib.suppress(OSError):
            (folder / incident_file.PAGE).unlink()  # an older page would be out of date
        raise subprocess.SubprocessError(masking.redact(text.last_line(stderr)) or "killed")
