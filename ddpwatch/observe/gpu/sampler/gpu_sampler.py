"""The process that talks to the driver, so that the watchdog can abandon it.

It writes one JSON line per `monitor.SamplerMessage`. Each byte on stdin asks for a reading at once.
"""

from __future__ import annotations

import json
import os
import select
import signal
import threading
from time import monotonic
from typing import Callable, Mapping, NoReturn

from . import nvml

PERIOD_S = 1.0
XID_PERIOD_S = 0.25


def visible(gpus: list[nvml.Reading], environ: Mapping[str, str]) -> list[nvml.Reading]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES names, or all of them where that is in doubt."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return gpus
    alike = len({gpu["name"] for gpu in gpus}) == 1 and gpus[0]["name"] is not None
    ordered = (
        (alike or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")
        and all(gpu["pci"] and not gpu["mig_uuids"] for gpu in gpus)
        and [gpu["pci"] for gpu in gpus] == sorted(gpu["pci"] for gpu in gpus)
    )
    chosen = []
    for word in map(str.strip, environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if word.isdecimal():
            found = gpus[int(word) : int(word) + 1] if ordered else []
        elif word.startswith(("GPU-", "MIG-")):
            prefix = word.replace("MIG-", "", 1).split("/")[0] if "/" in word else word
            found = [
                gpu
                for gpu in gpus
                if any(uuid.startswith(prefix) for uuid in (gpu["uuid"] or "", *gpu["mig_uuids"]))
            ]
        else:
            break  # as CUDA does
        if len(found) != 1:
            return gpus
        chosen += found
    return [gpu for gpu in gpus if gpu in chosen] or gpus


class Sampler:
    """`run` reads NVML on the main thread, once a second and on each `ask` from another thread."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._requests = 0
        self._asked = threading.Event()

    def ask(self, times: int) -> None:
        self._requests += times
        self._asked.set()

    def run(self, keep_alive: Callable[[], None]) -> NoReturn:
        """The process ends when `keep_alive` returns, even while the driver blocks."""

        def watch() -> None:
            try:
                keep_alive()
            finally:
                os._exit(0)

        for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler may warn every process
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=watch, daemon=True).start()
        try:
            self._sample()
        finally:
            os._exit(0)  # the library's exit handlers call the driver too

    def _sample(self) -> None:
        self._send()  # shows that Python has started, so any later silence is the driver's
        try:
            driver, devices = nvml.start()
        except nvml.Absent as absent:
            self._send(absent=str(absent), mismatch=isinstance(absent, nvml.VersionMismatch))
            return
        chosen = visible([device.facts for device in devices], os.environ)
        devices = [device for device in devices if device.facts in chosen]
        self._send(driver=driver, found=chosen)
        events = nvml.XidEvents(devices)
        answered = 0
        due = 0.0
        while True:
            self._asked.clear()
            requests = self._requests
            xids = list(events.drain())
            if xids:
                self._send(xids=xids)
            if requests != answered or monotonic() >= due:
                for device in devices:
                    self._send(asking=device.index)
                    self._send(gpu=device.read(thorough=requests != answered))
                self._send(answered=requests)
                answered = requests
                due = monotonic() + PERIOD_S
            self._asked.wait(min(XID_PERIOD_S, due - monotonic()))

    def _send(self, **message: object) -> None:
        self._write(json.dumps({"at": monotonic(), **message}).encode() + b"\n")


def main(parent: int) -> None:
    """Runs as the watchdog's child."""
    # NVIDIA's stub library prints a banner, which must not land among the messages.
    out = os.dup(1)
    os.dup2(2, 1)
    sampler = Sampler(lambda line: os.write(out, line))

    def listen() -> None:
        while os.getppid() == parent:  # a fork of the parent can hold stdin open
            if select.select([0], [], [], 2)[0]:
                if not (received := os.read(0, 4096)):
                    return
                sampler.ask(len(received))

    sampler.run(listen)
