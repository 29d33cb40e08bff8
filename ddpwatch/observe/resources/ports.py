"""Reads the InfiniBand and RoCE ports from sysfs. Each read asks the card, and so may block."""

import contextlib
from pathlib import Path

from ddpwatch.model.links import PortReading
from ddpwatch.probe.system import cgroups

ROOT = Path("/sys/class/infiniband")
COUNTERS = (
    "port_xmit_data",
    "port_rcv_data",
    "link_downed",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
)


def exist() -> bool:
    with contextlib.suppress(OSError):
        return any(ROOT.iterdir())
    return False


def read_all() -> list[PortReading]:
    readings = []
    for folder in sorted(ROOT.glob("*/ports/[0-9]*")):
        state = cgroups.read(folder / "state").strip()
        texts = {name: cgroups.read(folder / "counters" / name).strip() for name in COUNTERS}
        counters = {name: int(value) for name, value in texts.items() if value.isdecimal()}
        if folder.name.isdecimal():
            is_active = "ACTIVE" in state if state else None
            readings.append(
                PortReading(folder.parents[1].name, int(folder.name), is_active, counters)
            )
    return readings
