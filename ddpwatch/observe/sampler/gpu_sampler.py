"""The process that talks to the driver, so that the watchdog can abandon it.

It writes one JSON line per message (`gpus.Message`). Each byte on stdin asks for a reading at once.
"""

import json
import os
import select
import signal
import threading
from collections.abc import Mapping
from time import monotonic

from ddpwatch.observe import nvml

PERIOD_S, XID_PERIOD_S = 1.0, 0.25


def visible(gpus: list[nvml.Reading], environ: Mapping[str, str]) -> list[nvml.Reading]:
    """The GPUs that CUDA_VISIBLE_DEVICES names, or all of them where that is in doubt."""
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
            prefix = word.removeprefix("MIG-").split("/")[0] if "/" in word else word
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
    def __init__(self, parent: int) -> None:
        self._parent = parent
        self._requests = 0
        self._asked = threading.Event()
        # NVIDIA's stub library prints a banner, which must not land among the messages.
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        self._send()  # from here on, silence is the driver's
        try:
            driver, devices = nvml.start()
        except nvml.Absent as absent:
            self._send(absent=str(absent))
            return
        chosen = visible([device.facts for device in devices], os.environ)
        devices = [device for device in devices if device.facts in chosen]
        self._send(driver=driver, found=chosen)
        events = nvml.XidEvents(devices)
        answered, due = 0, 0.0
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
                answered, due = requests, monotonic() + PERIOD_S
            self._asked.wait(min(XID_PERIOD_S, due - monotonic()))

    def _send(self, **message: object) -> None:
        print(json.dumps({"at": monotonic(), **message}), file=self._out, flush=True)

    def _listen(self) -> None:
        """In a thread, so that the process ends with its parent even while the driver blocks."""
        while os.getppid() == self._parent:  # a fork of the parent can hold stdin open
            if select.select([0], [], [], 2)[0]:
                if not (received := os.read(0, 4096)):
                    break
                self._requests += len(received)
                self._asked.set()
        os._exit(0)


def main(parent: int) -> None:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # a scheduler may warn every process
        signal.signal(number, signal.SIG_IGN)
    try:
        Sampler(parent).run()
    finally:
        os._exit(0)  # the library's exit handlers call the driver too
