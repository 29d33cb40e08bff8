"""The thread that reports on one process, and the few hooks that feed it."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
from time import monotonic, sleep
from types import FrameType
from typing import Any, Callable, TypeVar

from . import ending, frames, libc, torch_api
from .identity import Identity, environment
from .mailbox import Mailbox
from .motion import Motion
from .recorder import Recorder, spans

FORMAT = 1
RANK_PERIOD_S, OTHER_PERIOD_S = 0.25, 0.5
FEW_RANKS = 4
REPEAT_S = 5.0
LOOK_THREADS, LOOK_OPS = 1, 2

T = TypeVar("T")


class Probe:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._hooked = False
        self._owns_faulthandler = not faulthandler.is_enabled()
        self._last_words: int | None = None
        self._forked = False
        self._job: str | None = None
        self._torchrun = torch_api.is_torchrun()
        self._reset()

    def _reset(self) -> None:
        self._mailbox = Mailbox(self._folder)
        self._lock = threading.RLock()
        self._main = _thread.get_ident()
        self._recorder = Recorder()
        self._motion = Motion()
        self._identity = Identity(self._main, self._forked, self._torchrun)
        self._steppers: set[int] = set()
        self._devices: set[int] = set()
        self._gpus: list[str] = []
        self._gpu_log = ""
        self._versions: dict[str, str] = {}
        self.steps = self.heartbeats = self._pauses = self._sent = 0
        self._ended_at: float | None = None
        self._ending = ending.Ending()
        self._announced: object = None
        self._stacks_sent = self._mailbox.request().get("stacks", 0)
        self._watcher = self._own_ident = self._own_tid = 0
        self._is_rank = self._finalizing = False
        self._period_s = OTHER_PERIOD_S
        self._error: str | None = None

    # Hooks, which run in the script's threads

    def install(self) -> None:
        if self._mailbox.has_sidecar:
            self._mailbox.set_variables()
            self._job = frames.text(os.environ["DDPWATCH_JOB"])
        # Now, so that a runtime that handles SIGSEGV itself, such as a JVM, comes after us.
        self._last_words = self._mailbox.open_last_words(self._owns_faulthandler)
        sys.meta_path.insert(0, self)
        self.find_spec()
        sys.exit = ending.NotingExit(self._note_exit)
        atexit.register(self._at_exit)
        # Runs before Python joins the script's threads, and in forked children, which skip atexit.
        getattr(threading, "_register_atexit", id)(self._script_ended)
        os.register_at_fork(after_in_child=self._after_fork)
        _thread.start_new_thread(self._run, ())  # unlisted, so no script waits to join it

    def find_spec(self, *_: object, **__: object) -> None:
        """Finds nothing, but gets a turn on the importing thread, where adding a hook is safe."""
        if not self._hooked:
            self._hooked = self._try(lambda: torch_api.hook_optimizers(self._stepped), True)

    def invalidate_caches(self) -> None:
        """Called on every finder."""

    def _stepped(self, optimizer: Any) -> None:
        self.steps += 1
        if self.steps < 8 or not self.steps & 63:
            self._steppers.add(_thread.get_ident())
            if self.steps < 8:
                self._devices = self._devices | self._try(
                    lambda: torch_api.optimizer_devices(optimizer), self._devices
                )

    def _note_exit(self, status: object) -> None:
        if _thread.get_ident() == self._main:
            self._try(self._identity.refresh, None)
            self._try(lambda: self._ending.note_exit(status, self.steps + self.heartbeats), None)

    def _script_ended(self) -> None:
        if self._is_rank or not self._forked or self._interesting():
            self._try(self._beat, None)

    def _at_exit(self) -> None:
        self._ended_at = self._ended_at or monotonic()
        self._finalizing = True
        self._script_ended()

    def _after_fork(self) -> None:
        with contextlib.suppress(Exception):
            self._forked = True
            self._reset()
            if self._last_words is not None:  # a child's crash is not its parent's
                self._mailbox.disown(self._last_words)
                self._last_words = None
            _thread.start_new_thread(self._run, ())

    def pause(self, change: int) -> None:
        with self._lock:
            self._pauses = max(0, self._pauses + change)
            self._try(self._beat, None)  # at once: the block may never release the GIL

    # The thread

    def _try(self, action: Callable[[], T], otherwise: T) -> T:
        try:
            return action()
        except Exception as error:
            self._error = frames.text(repr(error))
            return otherwise

    def _run(self) -> None:
        # A signal taken by this thread would not interrupt the script's blocking calls.
        fatal = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, set(signal.valid_signals()) - fatal)
        self._own_ident, self._own_tid = _thread.get_ident(), _thread.get_native_id()
        if self._forked:
            sleep(0.05)  # most forks exec or exit sooner
        while not self._finalizing:
            self._try(self._wake, None)
            # Uneven, so that samples don't fall at the same point of every step.
            sleep(self._period_s * (0.8 + 0.4 * (monotonic() * 7919 % 1)))

    def _wake(self) -> None:
        request = self._mailbox.request()
        if (
            request.get("namespace") == self._mailbox.namespace
            and request["watcher"] != self._watcher
        ):
            self._watcher = request["watcher"]
            libc.allow_tracer(self._watcher)
        if self._mailbox.has_sidecar and self._mailbox.name in request.get("deputies", ()):
            self._deputize(request)
        host, log = request.get("gpu_sampler") or ("", "")
        if self._mailbox.has_sidecar and host == self._mailbox.name and log != self._gpu_log:
            from . import gpu_helper

            self._gpu_log = log
            gpu_helper.start(self._folder, host, os.path.basename(log))
        self._is_rank = self._mailbox.name in request.get("ranks", ())
        # Each beat costs CPU, so the ranks of a full node take longer between them until a stall.
        crowd = 1 if request.get("look") else max(1, len(request.get("ranks", ())) / FEW_RANKS)
        self._period_s = min(OTHER_PERIOD_S, RANK_PERIOD_S * crowd if self._is_rank else 1)
        if self._is_rank and self._last_words is None:
            self._last_words = self._mailbox.open_last_words(self._owns_faulthandler)
        self._identity.refresh()
        # Repeated for a sidecar, which may come late, to a folder that anything may have touched.
        turn = monotonic() // REPEAT_S if self._mailbox.has_sidecar else 0
        identity = (self._identity.describe(), self.steps + self.heartbeats > 0, turn)
        news = identity != self._announced and (not self._forked or self._interesting())
        if self._is_rank or news or request.get("stacks", 0) != self._stacks_sent:
            self._beat()
            self._announced = identity

    def _deputize(self, request: dict[str, Any]) -> None:
        from . import deputy

        if request.get("ending"):
            deputy.end(request["termination_log"], request["verdict"])
        if request.get("look"):
            files = deputy.relay(request["ranks"])
            with self._lock:
                self._mailbox.send(files, ".proc")

    def _interesting(self) -> bool:
        """Whether a forked child is more than a loader worker or the like."""
        return bool(self._identity.claim or self.steps)

    def _training_thread(self, current: dict[int, FrameType], shutting_down: bool) -> int:
        if self._main in self._steppers:
            return self._main
        others = {
            i: t for i, t in frames.python_threads().items() if i != self._main and i in current
        }
        for ident, thread in others.items():
            if ident in self._steppers:
                return ident
            outlives_main = shutting_down and not thread.daemon and not hasattr(sys, "last_value")
            if outlives_main and not self._recorder.counters and not self.steps:
                return ident  # the script's work may be yet to come
        return self._main

    def _beat(self) -> None:
        # With a deadline, since the holder may be stuck in a driver call.
        if self._lock.acquire(timeout=2):
            try:
                self._mailbox.send(self._compose(monotonic(), self._mailbox.request()))
            finally:
                self._lock.release()

    def _compose(self, now: float, request: dict[str, Any]) -> dict[str, Any]:
        stacks = request.get("stacks", 0)
        capture, self._stacks_sent = stacks != self._stacks_sent, stacks
        look = max(request.get("look", 0) if self._is_rank else 0, LOOK_THREADS if capture else 0)
        if _thread.get_ident() != self._own_ident:
            look = 0
            self._identity.refresh()
        if self._identity.group is not None:
            self._try(lambda: self._recorder.poll(now), None)
        current = frames.current()
        current.pop(self._own_ident, None)
        shutting_down = self._finalizing or ending.shutting_down(current.get(self._main))
        training = self._training_thread(current, shutting_down)
        if shutting_down and training == self._main and self._ended_at is None:
            self._ended_at = now
        use_tripwire = look > 0 and training == self._main
        self._motion.sample(now, current, training, self._recorder.unfinished(), use_tripwire)
        self._sent += 1
        beat = {
            **self._identity.describe(),
            **self._facts(),
            "format": FORMAT,
            "namespace": self._mailbox.namespace,
            "parent": os.getppid(),
            "job": self._job,
            "probe_tid": self._own_tid,
            "at": now,
            "look": look,
            "stacks": stacks,
            "steps": self.steps,
            "heartbeats": self.heartbeats,
            "collectives": self._recorder.completed,
            "last_collective": self._recorder.latest,
            "waiting_s": self._recorder.waiting_s(now) if self._identity.group else None,
            "modules": len(sys.modules),
            "samples": self._motion.samples,
            "wait_samples": self._motion.wait_samples,
            "loader_samples": self._motion.loader_samples,
            "paused": self._pauses > 0,
            "still_s": now - self._motion.moved_at,
            "distributed": self._identity.group is not None,
        }
        if look:
            beat.update(self._details(now, current, training, look, request))
        else:
            stack = frames.stack(current.get(training), source=False)
            beat["threads"] = [{"name": "MainThread", "training": True, "frames": stack}]
        if self._ended_at is not None:
            beat.update(
                self._ending.describe(self.steps + self.heartbeats),
                ended_s=max(0.0, now - self._ended_at),
                environment=environment(),
            )
        beat["error"] = self._error
        return beat

    def _facts(self) -> dict[str, Any]:
        if "torch" not in self._versions and (self.steps or self._identity.group or self._ended_at):
            self._versions = self._try(torch_api.versions, {"torch": "unknown"})
        cuda = torch_api.cuda_initialized() and not self._identity.inherited_group
        if cuda and not self._finalizing and (not self._gpus or self._sent % 16 == 0):
            # Ranks often leave a stray context on GPU 0; the optimizer knows which GPU is theirs.
            preferred = self._devices if self._identity.group else set()
            self._gpus = self._try(lambda: torch_api.gpu_uuids(preferred), self._gpus)
        return {"cuda": cuda, "gpu_uuids": self._gpus, "versions": self._versions}

    def _details(
        self,
        now: float,
        current: dict[int, FrameType],
        training: int,
        look: int,
        request: dict[str, Any],
    ) -> dict[str, Any]:
        stack = list(frames.walk(current.get(training)))
        details: dict[str, Any] = {"threads": frames.threads(current, training)}
        if not self._is_rank:
            return details
        details["environment"] = environment()
        still_s = now - self._motion.moved_at
        if self._identity.group is not None and still_s > 1:
            details["timeout_s"] = torch_api.group_timeout(None)
        if still_s > 0.4 and (call := self._try(lambda: torch_api.blocking_call(stack), None)):
            call["spans"] = spans(call.pop("members"))
            details["call"] = call
        if look >= LOOK_OPS and self._identity.group is not None:
            details["groups"] = self._try(lambda: self._recorder.groups(now, still_s), None)
        if (error := frames.in_flight(training)) is not None:
            details["failure"] = frames.failure(error, fatal=False)
        if request.get("final"):
            details["position"] = self._try(lambda: frames.position(stack), None)
        return details
