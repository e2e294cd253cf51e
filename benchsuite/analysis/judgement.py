"""One verdict from the step's times and the layers', for measurements that were made at different times."""

from dataclasses import dataclass, field
from math import log

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.estimate import ALPHA, Estimate, Finding, is_large

# Of the threshold: once there is a change, a layer that explains this much of it is worth naming.
WORTH_NAMING = 0.25
OTHER_NAMES = "Most layers have other names on the two sides, so none can be compared."
FUSED = "Compiling fuses layers, so operators and kernels stand in for them."
NO_OPERATORS = "Compiling fuses layers. To have operators and kernels named instead, run the eager side with --profile."


@dataclass(frozen=True)
class Judgement:
    finding: Finding
    blame: Blame = field(default_factory=Blame)
    note: str | None = None


def judge(ratio: float, step: Estimate | None, layers: Contrast | None, threshold: float, alpha: float) -> Judgement:
    """`ratio` is the step's. The step and the layers can each raise an alarm, and each gets half of `alpha`."""
    finding = step.finding(threshold, alpha / 2) if step else "inconclusive"
    if layers is None or not layers.overlap:
        return Judgement(finding, note=OTHER_NAMES if layers else None)
    if step and finding in ("slower", "faster"):
        return explain(finding, step, layers, threshold)
    blame = layers.by_shares(alpha / 2, WORTH_NAMING * threshold)
    if blame.ratio is None or not is_large(blame.ratio, threshold):
        return Judgement(finding)
    # To shares, some layers getting faster is the same as the rest getting slower. Unless the rest are many, the
    # step has to say which it was.
    sides_with_them = blame.well_anchored or (ratio > 1) == (blame.ratio > 1)
    if finding == "same" or not sides_with_them or (step and not _has_room_for(step, blame.ratio)):
        most = (blame.layers[0].path or "the model's own code") if blame.layers else blame.kinds[0].kind
        note = f"The layers' shares moved, most that of {most}, but the step's time does not bear that out."
        return Judgement(finding, blame if blame.well_anchored else Blame(), note)
    note = "Found by the layers' shares: the step's time alone does not settle it."
    return Judgement("slower" if blame.ratio > 1 else "faster", blame, note)


def _has_room_for(step: Estimate, layer_ratio: float) -> bool:
    """For at least half of that change. On an accelerator a slower kernel may only fill time that was idle."""
    low, high = step.interval(ALPHA / 10)
    return bool(high > layer_ratio**0.5 if layer_ratio > 1 else low < layer_ratio**0.5)


def explain(finding: Finding, step: Estimate, layers: Contrast, threshold: float) -> Judgement:
    if not layers.overlap:
        return Judgement(finding, note=OTHER_NAMES)
    blame = layers.explaining(step, ALPHA, WORTH_NAMING * threshold)
    if blame.bulk_ratio is None:
        return Judgement(finding, blame, "There are too few layers to tell their change from the machine's.")
    rest = step.ratio / (blame.ratio or 1), blame.bulk_ratio
    if not (min(rest) >= 1 + threshold or max(rest) <= 1 / (1 + threshold)):
        return Judgement(finding, blame)
    if abs(log(blame.bulk_ratio)) < abs(log(rest[0])) / 2:
        return Judgement(finding, blame, "No layer accounts for most of it beyond doubt: suspect a disturbed run.")
    which = "The other layers" if blame.ratio else "All layers"
    note = f"{which} moved alike, by {blame.bulk_ratio - 1:+.1%}: suspect the machine, or a setting for the whole run."
    return Judgement(finding, blame, note)
