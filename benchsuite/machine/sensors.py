"""Reads a GPU's sensors through NVML while a worker runs its steps.

The thread runs in the controller, which is idle at that time. So it never takes the worker's GIL.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from threading import Event, Thread
from typing import Any, NamedTuple

# The energy counter is updated up to 100 ms apart. This period limits how exactly an update can be timed.
ENERGY_PERIOD_S = 0.02
# The other sensors are read once per this many energy readings.
OTHERS_EVERY = 5
# A call to a broken GPU can hang. After this time, the run continues without the sensors.
MAX_WAIT_S = 10


class Reading(NamedTuple):
    """`time_s` is on the monotonic clock, which all processes share. A sensor that did not answer is None."""

    time_s: float
    power_w: float | None
    sm_clock_mhz: float | None
    memory_clock_mhz: float | None
    temperature_c: float | None
    throttle_bits: int | None


@dataclass
class Readings:
    """`energy` has pairs of time and joules. `no_power` says why energy and power are missing, if they are."""

    others: list[Reading] = field(default_factory=list)
    energy: list[tuple[float, float]] = field(default_factory=list)
    power_limit_w: float | None = None
    no_power: str | None = "NVML did not answer"

    def between(self, start_s: float, end_s: float) -> "Readings":
        others = [reading for reading in self.others if start_s <= reading.time_s <= end_s]
        energy = [reading for reading in self.energy if start_s <= reading[0] <= end_s]
        return Readings(others, energy, self.power_limit_w, self.no_power)


class _Gpu:
    def __init__(self, nvml: Any, uuid: str) -> None:
        self._nvml, self.is_shared = nvml, uuid.startswith("MIG-")
        self._handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
        if self.is_shared:
            self._handle = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._handle)

    def _ask(self, *names: str, of: tuple[int, ...] = ()) -> int | None:
        """The first answer. NVML renamed some functions, so a driver or nvidia-ml-py may lack one."""
        for name in names:
            with suppress(AttributeError, self._nvml.NVMLError):
                return int(getattr(self._nvml, f"nvmlDeviceGet{name}")(self._handle, *of))
        return None

    def _watts_or_joules(self, name: str) -> float | None:
        """NVML reports milliwatts and millijoules, and only for a whole GPU."""
        value = None if self.is_shared else self._ask(name)
        return None if value is None else value / 1000

    def power_limit_w(self) -> float | None:
        return self._watts_or_joules("EnforcedPowerLimit")

    def energy_j(self) -> float | None:
        return self._watts_or_joules("TotalEnergyConsumption")

    def read(self) -> Reading:
        nvml = self._nvml
        return Reading(
            time.monotonic(),
            self._watts_or_joules("PowerUsage"),
            self._ask("ClockInfo", of=(nvml.NVML_CLOCK_SM,)),
            self._ask("ClockInfo", of=(nvml.NVML_CLOCK_MEM,)),
            self._ask("Temperature", "TemperatureV", of=(nvml.NVML_TEMPERATURE_GPU,)),
            self._ask("CurrentClocksEventReasons", "CurrentClocksThrottleReasons"),
        )


def _open(uuid: str) -> _Gpu | str:
    """The GPU, or why it cannot be read. NVML stays open for the later runs, since opening it can take a second."""
    try:
        import pynvml
    except ImportError:
        return "nvidia-ml-py is not installed. Run `pip install nvidia-ml-py`"
    try:
        pynvml.nvmlInit()
        return _Gpu(pynvml, uuid)
    except pynvml.NVMLError as error:
        return f"NVML cannot read this GPU ({type(error).__name__.removeprefix('NVMLError_')})"


def _sample(uuid: str, readings: Readings, ready: Event, stop: Event) -> None:
    try:
        gpu = _open(uuid)
        if isinstance(gpu, str):
            readings.no_power = gpu
            return
        readings.power_limit_w = gpu.power_limit_w()
        readings.no_power = "a MIG instance shares its GPU's power sensor" if gpu.is_shared else None
    finally:
        ready.set()
    for index in count():
        if (energy_j := gpu.energy_j()) is not None:
            readings.energy.append((time.monotonic(), energy_j))
        if index % OTHERS_EVERY == 0:
            readings.others.append(gpu.read())
        if stop.wait(ENERGY_PERIOD_S):
            return


@contextmanager
def sampling(uuid: str) -> Iterator[Readings]:
    """Collects readings until the block ends."""
    readings, ready, stop = Readings(), Event(), Event()
    thread = Thread(target=_sample, args=(uuid, readings, ready, stop), daemon=True)
    thread.start()
    try:
        ready.wait(MAX_WAIT_S)
        yield readings
    finally:
        stop.set()
        thread.join(MAX_WAIT_S)
