"""Every NVML call. Any of them can block for good, so only the sampler process imports this.

Readings are the JSON form of `GpuSample`: importing the model would only add to the process's size.
"""

from __future__ import annotations

from typing import Any, Dict, Iterator

import pynvml

NO_DRIVER = 9
NO_LIBRARY = 12
NO_FUNCTION = 13
LOST = 15
RESET_REQUIRED = 16
VERSION_MISMATCH = 18
XID_EVENTS = 0x8
IDLE = 0x1
SOFTWARE_THERMAL = 0x20
THROTTLES = {0x60: "thermal", 0x80: "power brake", 0x8: "hardware slowdown", 0x4: "power cap"}

# Field ids are spelled out, since an older pynvml lacks their names.
MEMORY_TEMPERATURE = 82
PCIE_REPLAYS = 94
PCIE_FATAL = 180
RECOVERY_ACTION = 230
NVLINK_ERRORS = (38, 52, 59)  # CRC, replay and recovery errors, of all links together
RESETS = (1, 2, 3, 4, 6, 7)  # recovery actions: reset, reboot and drain, in their variants
THRESHOLDS = {"shutdown_c": 0, "slowdown_c": 1, "memory_max_c": 2, "max_operating_c": 3}
MARGIN_FIELDS = {"shutdown_c": 193, "slowdown_c": 194, "max_operating_c": 196}
VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
SLOW_ROUNDS = 10  # error counters are the slowest calls, and seldom change

Reading = Dict[str, Any]


class Absent(Exception):
    """There is nothing to sample. The message says why."""


class VersionMismatch(Absent):
    """CUDA can't start either, as after a driver upgrade without a reboot."""


def start() -> tuple[str | None, list[Device]]:
    """Returns the driver's version and its GPUs."""
    try:
        pynvml.nvmlInit()
        number = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        reasons = {
            NO_LIBRARY: "NVIDIA's library libnvidia-ml.so.1 was not found",
            NO_DRIVER: "NVIDIA's driver is not loaded",
            VERSION_MISMATCH: "NVIDIA's library and kernel driver differ in version; "
            "a reboot usually fixes that",
        }
        kind = VersionMismatch if error.value == VERSION_MISMATCH else Absent
        raise kind(reasons.get(error.value, f"NVML did not start: error {error.value}")) from None
    devices = [Device(index) for index in range(number)]
    # A container may count GPUs that it is not allowed to open.
    devices = [device for device in devices if device.handle is not None or device.lost]
    if not devices:
        raise Absent("NVIDIA's driver shows no GPU")
    return _text(_call("nvmlSystemGetDriverVersion")[0]), devices


def _call(name: str, *arguments: object) -> tuple[Any, int]:
    """Returns the result or None, and NVML's return code."""
    try:
        return getattr(pynvml, name)(*arguments), 0
    except pynvml.NVMLError as error:
        return None, error.value
    except Exception:
        # An older pynvml lacks functions, a newer one has an error class of its own for some that
        # the driver lacks, and on WSL a name may not be UTF-8.
        return None, NO_FUNCTION


def _text(value: str | bytes | None) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _celsius(value: int | None, least: int = 1) -> int | None:
    """Cards without a sensor answer 0, and failing ones answer nonsense."""
    return value if value is not None and least <= value <= 150 else None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        # Kept for good: a look-up can fail once any GPU of the machine is lost.
        self.handle, code = _call("nvmlDeviceGetHandleByIndex", index)
        self.lost = code == LOST
        self._reset_required = False
        self._missing: set[object] = set()
        self._rounds = 0
        self._counters: Reading = {}
        self._margin_zero_c: int | None = None
        self.facts: Reading = {
            "index": index,
            "uuid": _text(self._get("UUID")),
            "name": _text(self._get("Name")),
            "pci": _text(getattr(self._get("PciInfo"), "busId", None)),
            "capability": self._get("CudaComputeCapability"),
            "mig_uuids": self._mig_uuids(),
            "max_clock_mhz": self._get("MaxClockInfo", pynvml.NVML_CLOCK_SM),
        }
        for name, kind in THRESHOLDS.items():
            self.facts[name] = _celsius(self._get("TemperatureThreshold", kind), least=50)
        self._margins = self._fields(*MARGIN_FIELDS.values())

    def read(self, thorough: bool) -> Reading:
        if self.handle is not None:
            self.lost = self._reset_required = False
        temperature = _celsius(self._first(("TemperatureV", "Temperature"), 0))
        throttle = self._throttle()
        fields = self._fields(MEMORY_TEMPERATURE, RECOVERY_ACTION)
        load = self._get("UtilizationRates")
        memory = self._get("MemoryInfo")
        processes = self._get("ComputeRunningProcesses")
        if thorough or self._rounds % SLOW_ROUNDS == 0:
            self._counters = self._read_counters()
        self._rounds += 1
        reading = {
            **self.facts,
            **self._counters,
            **self._limits_from_margin(temperature, "thermal" in (throttle or ())),
            "temperature_c": temperature,
            "memory_temperature_c": _celsius(fields.get(MEMORY_TEMPERATURE)),
            "throttle": throttle,
            "power_w": _watts(self._get("PowerUsage")),
            "clock_mhz": self._get("ClockInfo", pynvml.NVML_CLOCK_SM),
            "utilization": getattr(load, "gpu", None),
            "memory_utilization": getattr(load, "memory", None),
            "memory_used": getattr(memory, "used", None),
            "memory_total": getattr(memory, "total", None),
            "pids": None if processes is None else [process.pid for process in processes],
        }
        if self._reset_required or RECOVERY_ACTION in fields:
            reading["needs_reset"] = self._reset_required or fields[RECOVERY_ACTION] in RESETS
        return {**reading, "lost": self.lost}

    def _get(self, name: str, *arguments: object) -> Any:
        key = (name, repr(arguments))
        if self.lost or self.handle is None or key in self._missing:
            return None
        value, code = _call(f"nvmlDeviceGet{name}", self.handle, *arguments)
        if code == NO_FUNCTION:
            self._missing.add(key)
        self.lost = code == LOST
        self._reset_required |= code == RESET_REQUIRED
        return value

    def _first(self, names: tuple[str, ...], *arguments: object) -> Any:
        """Makes a call that was renamed: drivers have the new name, the old one, or both."""
        answers = (self._get(name, *arguments) for name in names)
        return next((answer for answer in answers if answer is not None), None)

    def _fields(self, *ids: int) -> dict[int, int]:
        found = {}
        for field in self._get("FieldValues", ids) or ():
            if field.nvmlReturn == 0 and field.valueType < len(VALUE_MEMBERS):
                value = getattr(field.value, VALUE_MEMBERS[field.valueType], None)
                if value is not None:
                    found[field.fieldId] = int(value)
        return found

    def _mig_uuids(self) -> list[str]:
        if not (self._get("MigMode") or [0])[0]:
            return []
        slots = range(self._get("MaxMigDeviceCount") or 0)
        handles = [self._get("MigDeviceHandleByIndex", slot) for slot in slots]
        uuids = [_text(_call("nvmlDeviceGetUUID", h)[0]) for h in handles if h is not None]
        return [uuid for uuid in uuids if uuid]

    def _throttle(self) -> list[str] | None:
        bits = self._first(("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"))
        if bits is None:
            return None
        if bits & IDLE:  # clocks are down anyway, so the driver's cap slows nothing
            bits &= ~SOFTWARE_THERMAL
        return [name for mask, name in THROTTLES.items() if bits & mask]

    def _limits_from_margin(self, temperature: int | None, thermal: bool) -> Reading:
        """From Ada on, a card may give its limits only as distances from a point of zero margin."""
        unknown = [name for name in MARGIN_FIELDS if self.facts[name] is None]
        if not unknown:
            return {}
        margin = self._get("MarginTemperature")
        # Some drivers answer 0 or -1 on a cool card, which would put the limit wherever it is now.
        if temperature is not None and margin is not None and (margin > 0 or thermal):
            zero = _celsius(temperature + margin, least=60)
            self._margin_zero_c = max(zero or 0, self._margin_zero_c or 0) or None
        if self._margin_zero_c is None:
            return {}
        margins = {MARGIN_FIELDS["max_operating_c"]: 0, **self._margins}
        return {
            name: _celsius(self._margin_zero_c - margins[MARGIN_FIELDS[name]], least=50)
            for name in unknown
            if MARGIN_FIELDS[name] in margins
        }

    def _read_counters(self) -> Reading:
        fields = self._fields(PCIE_REPLAYS, PCIE_FATAL, *NVLINK_ERRORS)
        nvlink = [fields[field] for field in NVLINK_ERRORS if field in fields]
        rows = self._get("RemappedRows")
        return {
            "power_limit_w": _watts(self._first(("EnforcedPowerLimit", "PowerManagementLimit"))),
            "ecc_uncorrected": self._get(
                "TotalEccErrors",
                pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
                pynvml.NVML_VOLATILE_ECC,
            ),
            "remap_pending": bool(rows[2]) if rows else None,
            "remap_failed": bool(rows[3]) if rows else None,
            "pcie_replays": fields.get(PCIE_REPLAYS),
            "pcie_fatal_errors": fields.get(PCIE_FATAL),
            "nvlink_errors": sum(nvlink) if nvlink else None,
        }


class XidEvents:
    def __init__(self, devices: list[Device]) -> None:
        self._set = _call("nvmlEventSetCreate")[0]
        self._indices: dict[bytes, int] = {}
        for device in devices:
            if self._set is not None and device.handle is not None:
                _, code = _call("nvmlDeviceRegisterEvents", device.handle, XID_EVENTS, self._set)
                if code == 0:
                    # By address: handles don't compare equal, and a lost GPU won't give its UUID.
                    self._indices[bytes(device.handle)] = device.index

    def drain(self) -> Iterator[tuple[int, int]]:
        """GPU index and Xid of the events that have come. Bounded, since Xids come in storms."""
        for _ in range(64 if self._indices else 0):
            event = _call("nvmlEventSetWait_v2", self._set, 0)[0]
            if event is None:
                return
            index = self._indices.get(bytes(event.device))
            if index is None and event.device:
                index = _call("nvmlDeviceGetIndex", event.device)[0]
            if index is not None and event.eventType & XID_EVENTS:
                yield index, event.eventData
