"""The input of every check. A check raises UsageError if the profile lacks the values that it needs."""

from dataclasses import dataclass
from typing import TypeVar

from benchsuite.errors import UsageError
from benchsuite.profiler.advice.commands import AbCommands
from benchsuite.results.profile import ProfileRecord

_T = TypeVar("_T")
MAX_EVIDENCE = 3
# A layer, operator or line is reported if it takes at least this share of the step, or of all operator time.
COSTLY_SHARE = 0.1


def measured(value: _T | None) -> _T:
    if value is None:
        raise UsageError(
            "This profile lacks these values. `benchsuite.profile` and `run` measure them on CPU and CUDA."
        )
    return value


@dataclass(frozen=True)
class ProfiledRun:
    profile: ProfileRecord
    commands: AbCommands
    # The median of a run's clean steps, which is steadier than that of the few beside the profile.
    median_ms: float | None = None

    @property
    def on_host(self) -> bool:
        return self.profile.device == "cpu"

    @property
    def step_ms(self) -> float:
        """The time of a clean step if it is known, or else of a profiled step."""
        profile = self.profile
        if self.on_host and profile.data_ms and profile.slowdown:  # A median misses the waits that come in few steps.
            return profile.step_ms / profile.slowdown
        return self.median_ms or profile.clean_step_ms or profile.step_ms

    def without_slowdown(self, layers_ms: float) -> float:
        """The same share of `step_ms` as of the profiled step. Profiling does not change a kernel's time."""
        return layers_ms * self.step_ms / self.profile.step_ms if self.on_host else layers_ms

    def ms(self, layers_ms: float) -> str:
        return f"{self.without_slowdown(layers_ms):,.3f} ms"

    def part(self, layers_ms: float) -> str:
        return f"{self.ms(layers_ms)}, {self.without_slowdown(layers_ms) / self.step_ms:.0%} of the step"

    @property
    def idle_ms(self) -> float:
        """The device's idle time in a clean step. Profiling changes only the gaps, and not the kernels' times."""
        return max(self.step_ms - measured(self.profile.device_busy_ms), 0.0)

    @property
    def headroom_ms(self) -> float:
        """The most time that the whole model could save."""
        root = self.profile.layers[0]
        return self.without_slowdown(measured(root.total_ms) if root.headroom_ms is None else root.headroom_ms)
