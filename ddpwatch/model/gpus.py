"""What is known of one GPU. `None` always means "could not be observed"."""

from collections.abc import Collection
from dataclasses import dataclass

from ddpwatch.model.base import StrEnum


class Throttle(StrEnum):
    THERMAL = "thermal"
    POWER_BRAKE = "power brake"
    HARDWARE = "hardware slowdown"  # heat or power: the driver does not say which
    POWER_CAP = "power cap"


@dataclass(frozen=True, slots=True)
class Xid:
    code: int
    age_s: float = 0.0
    fatal: bool | None = None  # only the kernel's log says, and only of NVLink errors


@dataclass(frozen=True, slots=True)
class GpuPoint:
    age_s: float
    temperature_c: int | None = None
    clock_mhz: int | None = None
    throttled: bool | None = None


@dataclass(frozen=True, slots=True)
class GpuSample:
    index: int  # NVML's, as nvidia-smi shows it
    uuid: str | None = None
    host: str = ""
    name: str | None = None
    pci: str | None = None
    capability: tuple[int, int] | None = None
    mig_uuids: tuple[str, ...] = ()
    temperature_c: int | None = None
    max_operating_c: int | None = None
    slowdown_c: int | None = None
    shutdown_c: int | None = None
    memory_temperature_c: int | None = None
    memory_max_c: int | None = None
    throttle: tuple[Throttle, ...] | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    utilization: int | None = None
    memory_utilization: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    pids: tuple[int, ...] | None = None
    ecc_uncorrected: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    pcie_replays: int | None = None
    pcie_fatal_errors: int | None = None
    nvlink_errors: int | None = None
    needs_reset: bool | None = None
    lost: bool = False
    unresponsive: bool = False
    blocking: bool = False  # the call that has not returned was about this GPU
    node: int | None = None  # in a job on several nodes
    overheating: bool = False  # --on-overheat ends the job for it
    xids: tuple[Xid, ...] = ()  # since ddpwatch started; the latest of each code
    history: tuple[GpuPoint, ...] = ()  # oldest first; only in evidence

    @property
    def throttled(self) -> bool | None:
        """Slowed by something other than an ordinary power cap."""
        if self.throttle is None:
            return None
        return any(reason is not Throttle.POWER_CAP for reason in self.throttle)

    def is_one_of(self, uuids: Collection[str]) -> bool:
        # torch gives a UUID without NVML's "GPU-" or "MIG-" prefix.
        return any(own[4:] in uuids for own in (self.uuid or "", *self.mig_uuids))
