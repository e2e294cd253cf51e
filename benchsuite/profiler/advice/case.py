"""What every check is given. A check raises UsageError if the profile lacks what it needs."""

from dataclasses import dataclass
from typing import TypeVar

from benchsuite.errors import UsageError
from benchsuite.profiler.advice.commands import Trials
from benchsuite.results.profile import ProfileRecord

_T = TypeVar("_T")
MOST_EVIDENCE = 3
# From this share of the step, or of all operators, a layer, operator or line is worth a finding.
COSTLY_SHARE = 0.1


def measured(value: _T | None) -> _T:
    if value is None:
        raise UsageError("This profile lacks the figures. `benchsuite.profile` and `run` measure them on CPU and CUDA.")
    return value


@dataclass(frozen=True)
class Case:
    profile: ProfileRecord
    trials: Trials

    @property
    def on_host(self) -> bool:
        return self.profile.device == "cpu"

    @property
    def step_ms(self) -> float:
        """Without the profiler, if that is known."""
        return self.profile.clean_step_ms or self.profile.step_ms

    def unslowed(self, layers_ms: float) -> float:
        """Profiling slows the host, and what it adds is not there to be saved."""
        return layers_ms * min(self.step_ms / self.profile.step_ms, 1.0) if self.on_host else layers_ms

    @property
    def idle_ms(self) -> float:
        """Of a clean step. Kernels take as long in it as in a profiled one, and only the gaps differ."""
        return max(self.step_ms - measured(self.profile.device_busy_ms), 0.0)

    @property
    def headroom_ms(self) -> float:
        """The most that the whole model could gain."""
        root = self.profile.layers[0]
        return self.unslowed(measured(root.total_ms) if root.headroom_ms is None else root.headroom_ms)
