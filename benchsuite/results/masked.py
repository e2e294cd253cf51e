"""Records without their secrets. They are masked when they are stored, and again when an older release's are read."""

from dataclasses import replace

from benchsuite.masking import (
    masked,
    masked_arguments,
    masked_source,
    masked_variables,
    remember_arguments,
    remember_variables,
)
from benchsuite.results.comparison import Comparison
from benchsuite.results.profile import ProfileRecord
from benchsuite.results.result import Result
from benchsuite.results.spec import RunSpec


def remember_secrets(spec: RunSpec) -> None:
    """They are then masked in errors and logs too."""
    remember_arguments(spec.script_args)
    remember_variables(spec.env)


def masked_spec(spec: RunSpec) -> RunSpec:
    if not (spec.script_args or spec.env):
        return spec
    remember_secrets(spec)
    return replace(spec, script_args=masked_arguments(spec.script_args), env=masked_variables(spec.env))


def _masked_profile(profile: ProfileRecord) -> ProfileRecord:
    frames, lines = profile.frames, profile.unattributed_lines
    return replace(
        profile,
        notes=list(map(masked, profile.notes)),
        frames=frames and [replace(frame, text=masked_source(frame.text)) for frame in frames],
        unattributed_lines=lines and [replace(line, text=masked_source(line.text)) for line in lines],
    )


def masked_result(result: Result) -> Result:
    script, check, machine = result.script, result.baseline, result.machine
    if script and script.slow_steps:
        script = replace(
            script, slow_steps=[replace(each, text=masked_source(each.text)) for each in script.slow_steps]
        )
    spec = masked_spec(result.spec)
    if check:
        not_paired = check.not_paired and masked(check.not_paired)
        check = replace(
            check,
            notes=list(map(masked, check.notes)),
            not_paired=not_paired,
            mismatch=check.mismatch and masked(check.mismatch),
        )
    return replace(
        result,
        spec=spec,
        error=result.error and masked(result.error),
        warnings=list(map(masked, result.warnings)),
        tags=masked_variables(result.tags),
        machine=machine and replace(machine, env=masked_variables(machine.env)),
        profile=result.profile and _masked_profile(result.profile),
        script=script,
        baseline=check,
    )


def masked_comparison(comparison: Comparison) -> Comparison:
    def value_of(name: str, value: str | None) -> str | None:
        return value and masked_variables({name: value})[name]

    return replace(
        comparison,
        settings=masked(comparison.settings),
        sides=comparison.sides and (masked(comparison.sides[0]), masked(comparison.sides[1])),
        differences=[
            replace(each, old=value_of(each.name, each.old), new=value_of(each.name, each.new))
            for each in comparison.differences
        ],
        notes=list(map(masked, comparison.notes)),
        warnings=list(map(masked, comparison.warnings)),
    )
