"""Xids from the kernel log, which has them even when NVML blocks or has no events."""

import contextlib
import os
import re

from ddpwatch.model import Xid

_XID = re.compile(rb"NVRM: Xid \((?:PCI:)?([0-9a-fA-F:.]+)\): (\d{1,4})\b(.*)")
_SEVERITY = re.compile(rb"\b(Non-?)?fatal\b", re.I)
_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]+)(?:\.\d)?", re.I)
MAX_READS = 256  # per call, so that a flooded log cannot hold up the watchdog


def pci_address(text: str | None) -> tuple[int, ...] | None:
    """Domain, bus and device: NVML writes `00000000:61:00.0` and the kernel `0000:61:00`."""
    match = _ADDRESS.fullmatch(text or "")
    return tuple(int(part, 16) for part in match.groups()) if match else None


class KernelLog:
    """Lines written from now on. Silent where the log is closed to us, as in most containers."""

    def __init__(self, path: str = "/dev/kmsg") -> None:
        self._fd: int | None = None
        try:
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            os.lseek(self._fd, 0, os.SEEK_END)
        except OSError:
            self.close()

    def xids(self) -> list[tuple[tuple[int, ...], Xid]]:
        """Returns each Xid since the last call, after its GPU's PCI address."""
        found: list[tuple[tuple[int, ...], Xid]] = []
        for _ in range(MAX_READS):
            try:
                record = b"" if self._fd is None else os.read(self._fd, 8192)
            except BrokenPipeError:
                continue  # unread records were overwritten; the next read gives its oldest record
            except OSError:
                break
            if not record:
                break
            for device, code, detail in _XID.findall(record):
                if address := pci_address(device.decode()):
                    severity = _SEVERITY.search(detail)
                    fatal = not severity[1] if severity else None
                    found.append((address, Xid(int(code), fatal=fatal)))
        return found

    def close(self) -> None:
        if self._fd is not None:
            with contextlib.suppress(OSError):
                os.close(self._fd)
            self._fd = None
