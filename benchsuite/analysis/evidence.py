"""What one source of measurements says about a change of the step time, and what the layers' times add to it.

The sources are in `pairs` and `unpaired`. `verdict.weigh` ranks them.
"""

from dataclasses import dataclass, field, replace
from math import log
from typing import Any, Literal, Self

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.estimate import ALPHA, CHANGES, Estimate, Finding, direction_of, is_large

# A layer is reported if its change is at least this share of the threshold.
WORTH_NAMING = 0.25
OTHER_NAMES = "Most layers have different names on the two sides, so layers are not compared."
FUSED = "This compiled code has no layers, so operators and kernels are compared instead."


def tests_for(benchmarks: int) -> int:
    """Count the tests that share the chance of a false alarm. Each benchmark has two: its step, and its layers."""
    return 2 * max(benchmarks, 1)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """`ratio` is the new step time divided by the old one. Without replicates, there is no `estimate`."""

    method: Literal["pairs", "history", "runs", "probes"]
    old_ms: float
    new_ms: float
    ratio: float
    estimate: Estimate | None
    finding: Finding
    # Pairs are looked at several times, so their 95% interval needs a lower rate at each look.
    interval_alpha: float = ALPHA
    blame: Blame = field(default_factory=Blame)
    notes: tuple[str, ...] = ()

    @property
    def ci95(self) -> tuple[float, float] | None:
        return self.estimate.interval(self.interval_alpha) if self.estimate else None

    @property
    def change_ms(self) -> float:
        """The step's change, or 0 if none was found."""
        return (self.ratio - 1) * self.old_ms if self.finding in CHANGES else 0.0

    def with_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note))

    def as_fields(self) -> dict[str, Any]:
        """Return the fields of a `Comparison` that this evidence gives."""
        return {
            "verdict": self.finding,
            "method": self.method,
            "old_ms": self.old_ms,
            "new_ms": self.new_ms,
            "ratio": self.ratio,
            "ci95": self.ci95,
            "layers": self.blame.layers,
            "kinds": self.blame.kinds,
            "layer_ratio": self.blame.ratio,
            "layer_times": self.blame.sides,
            "notes": list(self.notes),
        }


def with_layers(step: Evidence, layers: Contrast, threshold: float, alpha: float, *, loaded: bool = False) -> Evidence:
    """Add the layers of runs that were made at different times. They explain the step's change, or find one.

    `loaded` says that a run had a warning about load.
    """
    if not layers.overlap:
        return step.with_note(OTHER_NAMES)
    if factors := layers.range_under_load(loaded=loaded):
        note = f"The layers changed by factors from {factors[0]:.2g} to {factors[1]:.2g}, so load or a global setting"
        return step.with_note(f"{note} hides the cause. Repeat the run on an idle machine, or use ab.")
    if step.finding in CHANGES:
        return explained(step, layers, threshold)
    blame = layers.by_shares(alpha, WORTH_NAMING * threshold)
    if blame.ratio is None or not is_large(blame.ratio, threshold):
        return step
    # From shares alone, faster layers look the same as a slowdown of all the others. Unless the others are many, the
    # step time must decide.
    step_agrees = blame.well_anchored or (step.ratio > 1) == (blame.ratio > 1)
    if step.finding == "same" or not step_agrees or (step.estimate and not _allows(step.estimate, blame.ratio)):
        most = (blame.layers[0].path or "the model's own code") if blame.layers else blame.kinds[0].kind
        note = f"The layers' shares changed, most of all for {most}, but the step time does not confirm a change."
        return replace(step, blame=blame if blame.well_anchored else Blame()).with_note(note)
    note = "The step time alone is inconclusive, but these layers now take a different share of the step."
    return replace(step, finding=direction_of(blame.ratio), blame=blame).with_note(note)


def _allows(step: Estimate, layer_ratio: float) -> bool:
    """Whether the step's interval allows half of that change. On a GPU, a slower kernel may only use up idle time."""
    low, high = step.interval(ALPHA / 10)
    return bool(high > layer_ratio**0.5 if layer_ratio > 1 else low < layer_ratio**0.5)


def explained(step: Evidence, layers: Contrast, threshold: float) -> Evidence:
    """Name the layers that explain a step which is known to have changed."""
    assert step.estimate is not None
    if not layers.overlap:
        return step.with_note(OTHER_NAMES)
    blame = layers.explaining(step.estimate, ALPHA, WORTH_NAMING * threshold)
    step = replace(step, blame=blame)
    if blame.bulk_ratio is None:
        return step.with_note("There are too few layers to separate their change from machine noise.")
    unexplained = step.ratio / (blame.ratio or 1)
    rest = unexplained, blame.bulk_ratio
    if not (min(rest) >= 1 + threshold or max(rest) <= 1 / (1 + threshold)):
        return step
    if abs(log(blame.bulk_ratio)) < abs(log(unexplained)) / 2:
        return step.with_note("No layer clearly explains most of the change. A run may have been disturbed.")
    which = "The other layers" if blame.ratio else "All layers"
    note = f"{which} changed by about {blame.bulk_ratio - 1:+.1%}. The likely cause is the machine or a global setting."
    return step.with_note(note)
