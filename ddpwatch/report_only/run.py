"""The watcher's process. Its loop has no step that acts: nothing here can signal a rank."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import psutil

from ddpwatch import masking, settings, text
from ddpwatch.jobs import probe_folder
from ddpwatch.jobs.signals import Signals
from ddpwatch.model import Action, Decision, Event, EventName, UsageError
from ddpwatch.model.waits import Idle
from ddpwatch.observe.heartbeats import Heartbeats
from ddpwatch.probe import ONLY_WATCHED
from ddpwatch.report_only.process import Descendants, WatchedProcess
from ddpwatch.settings import Settings
from ddpwatch.watchdog.alarms import Alarms
from ddpwatch.watchdog.alarms.weights import ask_for_checks
from ddpwatch.watchdog.context import Mode, RunContext, Target
from ddpwatch.watchdog.errors import contained
from ddpwatch.watchdog.job_view import Conclusion
from ddpwatch.watchdog.node import Node
from ddpwatch.watchdog.one_node import OneNode
from ddpwatch.watchdog.tick import TICK_S, Ticker

EXIT_POLL_S = 0.05
_NO_ACTION = Decision(Action.REPORT, "ddpwatch.watch() only reports")


def _only_report(proposal: Conclusion) -> Conclusion:
    return replace(proposal, end=None, decision=_NO_ACTION)


def only_reporting(given: Settings, *, relayed: bool) -> Settings:
    """Drops the settings that end a job, or that change what it does."""
    return replace(
        given,
        on_hang="report",
        hang_timeout_s=None,
        max_stall_s=None,
        on_overheat="warn",
        check_weights="off" if given.check_weights == "off" else "warn",
        rescue=None,
        resume_from=None,
        log_format="console" if relayed and given.log_format == "auto" else given.log_format,
    )


class Watcher:
    """Watches until the process has ended, or the watcher itself is told to stop."""

    def __init__(self, context: RunContext, process: WatchedProcess, folder: Path) -> None:
        self._context = context
        self._process = process
        self._target = Target(process, Descendants(process.pid), Heartbeats(folder))
        self._target.heartbeats.install()
        ask_for_checks(context.settings, self._target.heartbeats)
        (folder / ONLY_WATCHED).touch()
        self._ended = threading.Event()
        self._has_prompt = False
        self._observe_anew()

    def _observe_anew(self) -> None:
        self._node = Node(self._context, self._target)
        self._view = OneNode(self._context, self._node)
        alarms = Alarms(self._context, self._node)
        self._ticker = Ticker(self._context, self._node, alarms, _only_report)

    def run(self) -> None:
        context = self._context
        started = time.monotonic()
        threading.Thread(target=self._await_end, daemon=True).start()
        for warning in context.settings.warnings:
            context.emit(Event(EventName.SETTING_IGNORED, warning))
        where = f"events and evidence go to {context.folder.shown}/"
        context.emit(Event(EventName.JOB_STARTED, f"watching pid {self._process.pid}; {where}"))
        while not context.signals.stops and not self._ended.wait(TICK_S):
            with contained(context.events):
                self._tick()
        context.publisher.summarize()
        if self._ended.is_set() and (code := self._exit_code()) is not None:
            context.announce_finish(code, time.monotonic() - started)

    def _tick(self) -> None:
        node = self._node
        node.update(node.poll())
        self._ticker.tick(self._view)
        self._has_prompt |= node.summary.idle is Idle.USER
        if not any(rank.alive for rank in node.ranks) and self._process.is_alive():
            # Ranks that failed would stay listed, in place of the kernel that outlived them.
            for process in node.observer.process_table.processes.values():
                if process.died_at is not None:
                    self._target.heartbeats.forget(process.identity)
            self._context.reporter.end_stall()
            self._observe_anew()

    def _await_end(self) -> None:
        """Lets go of the process's stderr at once, since whoever reads it waits for its end."""
        while self._process.is_alive():
            time.sleep(EXIT_POLL_S)
        _silence(2)
        self._ended.set()

    def _exit_code(self) -> int | None:
        """Returns None if it was killed, and reaped before we looked."""
        if (code := self._process.exit_code) is not None:
            return 128 - code if code < 0 else code
        heartbeats = self._target.heartbeats
        own = (sender for sender in heartbeats.senders()[0] if sender.pid == self._process.pid)
        beat = next(map(heartbeats.read, own), None)
        if beat is None or beat.ended_s is None:
            return None
        outlived = self._has_prompt and beat.failure and beat.failure.type != "SystemExit"
        return 0 if outlived else beat.exit_code or 0


def _silence(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def _answer(folder: Path | None, error: str | None = None) -> bool:
    """Standard output is a socket to the script. Returns whether that has started its probe."""
    line = json.dumps({"folder": folder and str(folder), "error": error})
    with contextlib.suppress(OSError):  # it has stopped waiting
        os.write(1, f"\n{line}\n".encode())
        return bool(os.read(1, 1))
    return False


def _watch(pid: int, relayed: bool) -> None:
    process = WatchedProcess(pid)
    command = psutil.Process(pid).cmdline()
    chosen = only_reporting(settings.load({}, os.environ), relayed=relayed)
    with RunContext(Mode.COMMAND, chosen, command, Signals()) as context:
        context.events.shares_stderr = not relayed
        folder = probe_folder.make_folder()
        try:
            watcher = Watcher(context, process, folder)
            if _answer(folder):
                _silence(1)
                watcher.run()
        finally:
            for path in ((folder / "beats").resolve(), folder):  # beats may be a symlink
                shutil.rmtree(path, ignore_errors=True)


def main(pid: int, relayed: int) -> NoReturn:
    """`relayed` says that our stderr leads to the script, which shows it to the user."""
    try:
        _watch(pid, bool(relayed))
    except UsageError as error:
        _answer(None, text.printable(masking.redact(str(error))))
    except OSError as error:
        reason = f" ({error.strerror})" if error.strerror else ""
        _answer(None, f"can't write the probe's files{reason}; free some room, or set TMPDIR")
    sys.stderr.flush()
    os._exit(0)  # a thread may be left in a driver or on a dead mount
