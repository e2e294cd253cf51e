"""Combines step times and layer times into one verdict, for runs that were made at different times."""

from dataclasses import dataclass, field
from math import log

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.estimate import ALPHA, Estimate, Finding, is_large

# A layer is reported if its change is at least this share of the threshold.
WORTH_NAMING = 0.25
OTHER_NAMES = "Most layers have different names on the two sides, so layers are not compared."
FUSED = "This compiled code has no layers, so operators and kernels are compared instead."
NO_OPERATORS = (
    "This compiled code has no layers. To compare operators and kernels instead, run the eager side with --profile."
)


@dataclass(frozen=True)
class Judgement:
    finding: Finding
    blame: Blame = field(default_factory=Blame)
    note: str | None = None


def judge(
    ratio: float,
    step: Estimate | None,
    layers: Contrast | None,
    threshold: float,
    alpha: float,
    *,
    finding: Finding | None = None,
    loaded: bool = False,
) -> Judgement:
    """`ratio` is the step's. The step and the layers can each raise an alarm, and each gets half of `alpha`.

    `finding` is the step's, if it has been tested already. `loaded` says that a run had a warning about load.
    """
    finding = finding or (step.finding(threshold, alpha / 2) if step else "inconclusive")
    if layers is None or not layers.overlap:
        return Judgement(finding, note=OTHER_NAMES if layers else None)
    if factors := layers.range_under_load(loaded=loaded):
        note = f"The layers changed by factors from {factors[0]:.2g} to {factors[1]:.2g}, so load or a global setting"
        return Judgement(finding, note=f"{note} hides the cause. Repeat the run on an idle machine, or use ab.")
    if step and finding in ("slower", "faster"):
        return explain(finding, step, layers, threshold)
    blame = layers.by_shares(alpha / 2, WORTH_NAMING * threshold)
    if blame.ratio is None or not is_large(blame.ratio, threshold):
        return Judgement(finding)
    # From shares alone, faster layers look the same as a slowdown of all the others. Unless the others are many, the
    # step time must decide.
    step_agrees = blame.well_anchored or (ratio > 1) == (blame.ratio > 1)
    if finding == "same" or not step_agrees or (step and not _allows(step, blame.ratio)):
        most = (blame.layers[0].path or "the model's own code") if blame.layers else blame.kinds[0].kind
        note = f"The layers' shares changed, most of all for {most}, but the step time does not confirm a change."
        return Judgement(finding, blame if blame.well_anchored else Blame(), note)
    note = "The step time alone is inconclusive, but these layers now take a different share of the step."
    return Judgement("slower" if blame.ratio > 1 else "faster", blame, note)


def _allows(step: Estimate, layer_ratio: float) -> bool:
    """Whether the step's interval allows half of that change. On a GPU, a slower kernel may only use up idle time."""
    low, high = step.interval(ALPHA / 10)
    return bool(high > layer_ratio**0.5 if layer_ratio > 1 else low < layer_ratio**0.5)


def explain(finding: Finding, step: Estimate, layers: Contrast, threshold: float) -> Judgement:
    if not layers.overlap:
        return Judgement(finding, note=OTHER_NAMES)
    blame = layers.explaining(step, ALPHA, WORTH_NAMING * threshold)
    if blame.bulk_ratio is None:
        return Judgement(finding, blame, "There are too few layers to separate their change from machine noise.")
    rest = step.ratio / (blame.ratio or 1), blame.bulk_ratio
    if not (min(rest) >= 1 + threshold or max(rest) <= 1 / (1 + threshold)):
        return Judgement(finding, blame)
    if abs(log(blame.bulk_ratio)) < abs(log(rest[0])) / 2:
        return Judgement(finding, blame, "No layer clearly explains most of the change. A run may have been disturbed.")
    which = "The other layers" if blame.ratio else "All layers"
    note = f"{which} changed by about {blame.bulk_ratio - 1:+.1%}. The likely cause is the machine or a global setting."
    return Judgement(finding, blame, note)
