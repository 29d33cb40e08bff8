"""Does what a sidecar asks a probe to do in its place."""

from __future__ import annotations

import os

from ..process import ProbedProcess
from ..protocol import Request
from . import gpu_helper, proxy


class SidecarDuties:
    """Only the probe's thread calls `serve`."""

    def __init__(self, process: ProbedProcess) -> None:
        self._process = process
        self._gpu_log = ""
        self._shutdown: proxy.TrainerShutdown | None = None

    def serve(self, request: Request) -> None:
        process = self._process
        host, log = request.get("gpu_sampler") or ("", "")
        if host == process.mailbox.name and log != self._gpu_log:
            self._gpu_log = log
            gpu_helper.start(process.folder, host, os.path.basename(log))
        if process.mailbox.name not in request.get("deputies", ()):
            return
        if request.get("ending"):
            trains = bool(process.may_train or process.progress.heartbeats)
            self._shutdown = self._shutdown or proxy.TrainerShutdown(request, trains)
            self._shutdown.poll(request)
        if request.get("look"):
            copies = proxy.relay(request["ranks"])
            with process.lock:
                process.mailbox.send(copies, ".proc")

    def at_exit(self) -> None:
        if self._shutdown:
            self._shutdown.at_exit()
