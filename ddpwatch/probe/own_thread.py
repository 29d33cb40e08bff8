"""The probe's one thread, which reads the watchdog's requests and answers them."""

from __future__ import annotations

import contextlib
import signal

# Bound now: gevent and eventlet later replace these in their modules with greenlets' own.
from _thread import get_ident, get_native_id, start_new_thread
from time import monotonic, sleep
from typing import TYPE_CHECKING, Callable

from . import files, torch_api
from .heartbeat_writer import HeartbeatWriter
from .process import ProbedProcess
from .protocol import Request
from .recorder.server import RecorderServer
from .system import libc

if TYPE_CHECKING:
    from .sidecar.duties import SidecarDuties

RANK_PERIOD_S = 0.25
OTHER_PERIOD_S = 0.5
FEW_RANKS = 4
GPU_SAMPLE_COST = 2
REANNOUNCE_S = 5.0


class ProbeThread:
    """`each_tick` and `each_report` do the other parts' chores, on this thread."""

    def __init__(
        self,
        process: ProbedProcess,
        writer: HeartbeatWriter,
        each_tick: Callable[[Request], None],
        each_report: Callable[[Request], None],
    ) -> None:
        self._process = process
        self._writer = writer
        self._each_tick = each_tick
        self._each_report = each_report
        self.server = RecorderServer(process.mailbox, process.recorder, process.graphs)
        self._started = False
        self._period_s = OTHER_PERIOD_S
        self._served: Request = {}  # the last request that was acted on
        self._announced: object = None
        self._tracer = 0
        self._sidecar: SidecarDuties | None = None

    def start(self) -> None:
        """Starts the thread, unless it runs already."""
        if not self._started:
            self._started = True
            with contextlib.suppress(RuntimeError):  # at exit, or at the limit of threads
                start_new_thread(self._run, ())  # unlisted, so no script waits to join it

    def allow_tracer(self, request: Request) -> None:
        ours = request.get("namespace") == self._process.mailbox.namespace
        if ours and request["watcher"] != self._tracer:
            self._tracer = request["watcher"]
            libc.allow_tracer(self._tracer)

    def at_exit(self) -> None:
        if self._sidecar:
            self._sidecar.at_exit()

    def _run(self) -> None:
        process = self._process
        # A signal taken by this thread would not interrupt the script's blocking calls.
        fatal = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, set(signal.valid_signals()) - fatal)
        process.own_ident = files.guarded_thread = get_ident()
        process.own_tid = get_native_id()
        libc.name_thread()
        if process.forked:
            sleep(0.05)  # most forks exec or exit sooner
        while not process.finalizing:
            process.guarded(self._tick, None)
            # The period is uneven, so that samples don't fall at the same point of every step.
            sleep(self._period_s * (0.8 + 0.4 * (monotonic() * 7919 % 1)))

    def _tick(self) -> None:
        process = self._process
        request = process.mailbox.request()
        if process.mailbox.has_sidecar:
            self._serve_sidecar(request)
        self._each_tick(request)
        if request is not self._served or not self._writer.moves(request):
            self._served = request
            self._serve(request)
        with process.lock:
            if not process.finalizing:
                self.server.refresh()

    def _serve_sidecar(self, request: Request) -> None:
        if self._sidecar is None and (request.get("gpu_sampler") or request.get("deputies")):
            from .sidecar.duties import SidecarDuties

            self._sidecar = SidecarDuties(self._process)
        if self._sidecar:
            self._sidecar.serve(request)

    def _serve(self, request: Request) -> None:
        process = self._process
        self.allow_tracer(request)
        process.is_rank = process.mailbox.name in request.get("ranks", ())
        # Samples are rarer until a stall where they cost more: on a node with many ranks, and on a
        # GPU, where each must read the recorder.
        cost = len(request.get("ranks", ())) / FEW_RANKS
        cost = max(cost, GPU_SAMPLE_COST if torch_api.cuda_initialized() else 1)
        slowdown = 1 if request.get("look") else cost
        self._period_s = min(OTHER_PERIOD_S, RANK_PERIOD_S * slowdown if process.is_rank else 1)
        process.identity.refresh()
        self._each_report(request)
        # A sidecar is told again and again: it may start late, and the shared folder may be wiped.
        interval = monotonic() // REANNOUNCE_S if process.mailbox.has_sidecar else 0
        described = None if process.is_rank else process.identity.describe()
        identity = (described, process.progress.total > 0, interval)
        changed = identity != self._announced and (not process.forked or process.may_train)
        if process.is_rank or changed or request.get("stacks", 0) != self._writer.stacks_sent:
            self._writer.send()
            self._announced = identity
