"""Runs every check on a profile."""

from dataclasses import replace

from benchsuite.errors import UsageError
from benchsuite.profiler.advice import of_layers, of_operators
from benchsuite.profiler.advice.commands import UNKNOWN_MODEL, AbCommands
from benchsuite.profiler.advice.findings import Advice
from benchsuite.profiler.advice.profiled_run import ProfiledRun
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.spec import RunSpec, default_precision

# A finding's kind is the name of its check.
CHECKS = (
    of_layers.costly_layers,
    of_operators.costly_operators,
    of_operators.costly_lines,
    of_layers.slow_input,
    of_layers.costly_optimizer,
    of_layers.work_outside_model,
    of_layers.idle_accelerator,
    of_layers.python_overhead,
    of_layers.far_from_limit,
    of_operators.layout_conversions,
    of_operators.unfused_attention,
    of_operators.host_synchronisation,
    of_layers.gradients_in_eval,
    of_layers.too_many_threads,
)


def _spec_of(profile: ProfileRecord) -> RunSpec:
    """Infer the settings of a profile that was made in Python and so has no RunSpec."""
    root = profile.layers[0]
    return RunSpec(
        model=UNKNOWN_MODEL,
        test="eval" if root.backward_ms is None and root.host_backward_ms is None else "train",
        device=profile.device,
        precision=default_precision(UNKNOWN_MODEL, profile.device),
        threads=profile.threads,
        compile=any(layer.opaque == "compiled" or layer.compiled for layer in profile.layers),
    )


def advise(profile: ProfileRecord, spec: RunSpec | None, median_ms: float | None = None) -> Advice:
    run = ProfiledRun(profile, AbCommands(spec if spec and spec.kind != "profile" else _spec_of(profile)), median_ms)
    findings, unchecked = [], {}
    for check in CHECKS:
        try:
            if finding := check(run):
                findings.append(replace(finding, kind=check.__name__, saves_ms=min(finding.saves_ms, run.step_ms)))
        except UsageError as error:
            unchecked[check.__name__] = str(error)
    return Advice(run.step_ms, sorted(findings, key=lambda finding: -finding.saves_ms), unchecked)
