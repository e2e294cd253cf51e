"""One verdict from the step's times and the layers', for measurements that were made at different times."""

from dataclasses import dataclass, field

from benchsuite.analysis.blame import Blame, Contrast
from benchsuite.analysis.estimate import ALPHA, Estimate, Finding, is_large

# Of the threshold: once there is a change, a layer that explains this much of it is worth naming.
WORTH_NAMING = 0.25


@dataclass(frozen=True)
class Judgement:
    finding: Finding
    blame: Blame = field(default_factory=Blame)
    note: str | None = None


def judge(step: Estimate | None, layers: Contrast | None, threshold: float, alpha: float) -> Judgement:
    """The step and the layers can each raise an alarm, and each gets half of `alpha`."""
    finding = step.finding(threshold, alpha / 2) if step else "inconclusive"
    if layers is None:
        return Judgement(finding)
    if step and finding in ("slower", "faster"):
        return explain(finding, step, layers, threshold)
    blame = layers.by_shares(alpha / 2, WORTH_NAMING * threshold)
    if blame.ratio is None or not is_large(blame.ratio, threshold):
        return Judgement(finding)
    if step and (finding == "same" or not _bears_out(step, blame.ratio, few=blame.few)):
        note = "The layers' shares moved, but the step's time does not bear that out."
        return Judgement(finding, blame if blame.few else Blame(), note)
    note = "Found by the layers' shares: the step's time alone is too noisy to show it."
    return Judgement("slower" if blame.ratio > 1 else "faster", blame, note)


def explain(finding: Finding, step: Estimate, layers: Contrast, threshold: float) -> Judgement:
    blame = layers.explaining(step, ALPHA, WORTH_NAMING * threshold)
    unexplained = step.ratio / (blame.ratio or 1)
    if not (is_large(unexplained, threshold) and is_large(blame.bulk_ratio, threshold)):
        return Judgement(finding, blame)
    if (unexplained > 1) != (blame.bulk_ratio > 1):
        return Judgement(finding, blame)
    which = "The other layers" if blame.ratio else "All layers"
    note = f"{which} moved alike, by {blame.bulk_ratio - 1:+.1%}: suspect the machine, or a setting for the whole run."
    return Judgement(finding, blame, note)


def _bears_out(step: Estimate, layer_ratio: float, *, few: bool) -> bool:
    """To shares, many layers getting faster is the same as the rest getting slower. Then the step has to agree."""
    low, high = step.interval(ALPHA / 10)
    fits = high > layer_ratio**0.5 if layer_ratio > 1 else low < layer_ratio**0.5
    return fits and (few or (step.ratio > 1) == (layer_ratio > 1))
