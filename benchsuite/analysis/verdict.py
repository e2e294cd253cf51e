"""Where a verdict is made. `verdicts` finds the baseline of each result, `compare` compares, and `weigh` decides."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import log
from pathlib import Path
from typing import Any, NamedTuple

from benchsuite.analysis.baselines import Baselines, accepted_ids
from benchsuite.analysis.details import bisect_commands, details
from benchsuite.analysis.environment import (
    Benchmark,
    all_facts,
    are_comparable,
    beyond_code,
    differences,
    environment,
    hardware,
    in_mean,
    is_unseen,
    settings,
    uses_mean,
    workload,
)
from benchsuite.analysis.estimate import ALPHA, CHANGES, robust_sd
from benchsuite.analysis.evidence import Evidence, tests_for
from benchsuite.analysis.index import Index
from benchsuite.analysis.matching import Match, latest_in, latest_of, matched
from benchsuite.analysis.paired import from_stored_pairs, per_sample_note
from benchsuite.analysis.unpaired import (
    History,
    StepTimes,
    from_single_processes,
    from_steps_and_probes,
    is_still_slow,
    may_be_the_machine,
    of_runs,
    with_layers_of,
)
from benchsuite.results.comparison import Comparison
from benchsuite.results.result import Result, Verdict, batch_factor
from benchsuite.results.store import started

LATEST = "each benchmark's baseline"
SAME_CODE = (
    "The code, the packages and the settings are those of the baseline, so the machine was probably slower."
    " This becomes a regression if the next run is slow too."
)
UNCOMMITTED = "A run had uncommitted changes. They may be the cause, and `bisect` does not see them."
# The baseline is an `ok` run, so the verdict cannot be `fixed`.
RUNS_AGAIN = "It is fixed: its last run was not ok."
# With this many benchmarks, the scatter of their ratios also estimates the drift. Scatter above the cap counts as real.
MIN_BENCHMARKS_FOR_SCATTER, MAX_SCATTER = 8, 0.03


class Compared(NamedTuple):
    old: Result | None
    new: Result | None
    comparison: Comparison


def verdicts(
    results: Sequence[Result],
    baseline: str,
    results_dir: Path,
    threshold: float,
    skipped: Callable[[str], None],
    *,
    planned: bool,
    with_missing: bool = False,
) -> list[Compared]:
    """Compare new results with `baseline`, which is a path or "latest".

    If it was `planned` with the sweep, results in that path that started later are ignored.
    """
    if baseline == "latest":
        index = Index.of(results_dir, skipped)
        return against_latest(results, index, results_dir, threshold, with_missing=with_missing)
    own = {result.id for result in results}
    end_s = max(started(result).timestamp() for result in results) if planned and results else math.inf
    old = latest_in(Path(baseline), skipped, lambda id, started_s: id not in own and started_s <= end_s)
    matches = matched(old, latest_of(results))
    return [Compared(*match, found) for match, found in zip(matches, compare(matches, threshold), strict=True)]


def against_latest(
    results: Sequence[Result], index: Index, results_dir: Path, threshold: float, *, with_missing: bool = False
) -> list[Compared]:
    """Compare results with their baselines in a folder. `with_missing` adds what only the previous sweep has."""
    accepted = accepted_ids(results_dir)
    earlier = Baselines(index, accepted, {result.id for result in results}, threshold, len(results))
    baselines = {result.id: baseline for result in results if (baseline := earlier.of(result))}
    matches: list[Match] = []
    for result in results:
        if baseline := baselines.get(result.id):
            matches.append(((baseline.run if result.timing else baseline.last).load_for_comparing(), result))
        else:
            matches.append((None, result))
    if with_missing:
        absent = (run.load_for_comparing() for run in earlier.absent(results, baselines.values()))
        matches += ((old, None) for old in absent if old)

    histories = {id: earlier.history_of(baseline) for id, baseline in baselines.items()}
    compared = []
    for (old, new), comparison in zip(matches, compare(matches, threshold, histories=histories), strict=True):
        since, notes = None, list(comparison.notes)
        baseline = baselines.get(new.id) if new else None
        if old and new and baseline:
            if comparison.alarming:
                since = earlier.since(new, baseline, comparison)
            if baseline.note:
                notes.append(baseline.note)
        if new and new.timing and earlier.failures_before(new, baseline):
            notes.append(RUNS_AGAIN)
        is_accepted = bool(old and new and new.id in accepted)
        compared.append(Compared(old, new, replace(comparison, since=since, notes=notes, accepted=is_accepted)))
    return compared


def compare(
    matches: Sequence[Match], threshold: float, *, benchmarks: int = 1, histories: Mapping[str, History] | None = None
) -> list[Comparison]:
    """Compare each old result with its new one. `histories` are found by the id of the new result.

    The chance of any false alarm is at most ALPHA, over all matches, or over so many `benchmarks` if that is more.
    """
    histories = histories or {}
    matches = [_in_one_measure(old, new, histories) for old, new in matches]
    log_ratios = [
        log(new.timing.step_ms / old.timing.step_ms)
        for old, new in matches
        if old and new and old.timing and new.timing and are_comparable(old, new)
    ]
    scatter = min(robust_sd(log_ratios), MAX_SCATTER) if len(log_ratios) >= MIN_BENCHMARKS_FOR_SCATTER else 0.0
    benchmarks = max(len(log_ratios), benchmarks)
    comparisons = []
    for old, new in matches:
        if not (old and new and old.timing and new.timing):
            comparison = _unmeasured(old, new)
        elif not are_comparable(old, new) or old == new:
            comparison = _untested(old, new, threshold, scatter)
        else:
            history = histories.get(new.id, History())
            comparison = _tested(old, new, weigh(old, new, history, threshold, benchmarks, scatter), threshold)
            comparison = _checked(comparison, old, new)
        if old and new and comparison.alarming:
            commands = bisect_commands(old, new)
            caveat = [UNCOMMITTED] if commands and any(run.source and run.source.dirty for run in (old, new)) else []
            comparison = replace(comparison, bisect=commands, notes=[*comparison.notes, *caveat])
        comparisons.append(comparison)
    return comparisons


def _in_one_measure(old: Result | None, new: Result | None, histories: Mapping[str, History]) -> Match:
    """If one run is judged by its mean, both are. A script's old times become those for its new number of samples."""
    if not (old and new and (uses_mean(old) or uses_mean(new) or histories.get(new.id, History()).uses_mean)):
        return old, new
    if old.timing and new.timing and new.spec.kind == "script":
        old = replace(old, timing=old.timing.scaled(batch_factor(old.samples_per_step, new.samples_per_step)))
    return in_mean(old), in_mean(new)


def _checked(comparison: Comparison, old: Result, new: Result) -> Comparison:
    """A run cannot pass if its baseline ran other code, or if its own numbers contradict each other."""
    if new.spec.kind == "script" and batch_factor(old.samples_per_step, new.samples_per_step) != 1:
        note = per_sample_note(old.samples_per_step or 0, new.samples_per_step or 0)
        comparison = replace(comparison, notes=list(dict.fromkeys([note, *comparison.notes])))
    mismatch = new.baseline.mismatch if new.baseline and new.baseline.id == old.id else None
    if mismatch and comparison.verdict != "slower":
        return replace(comparison, verdict="incomparable", failed_check=mismatch)
    failed = (text for code, text in zip(new.warning_codes, new.warnings, strict=False) if code == "contradiction")
    return replace(comparison, failed_check=next(failed, None))


def weigh(old: Result, new: Result, history: History, threshold: float, benchmarks: int, scatter: float) -> Evidence:
    """Rank all the evidence on two comparable runs, and return the best. Its finding is the verdict.

    Pairs rank first, because their two sides ran at the same time. Then come the step times with the layers' shares.
    So many `benchmarks` share the chance of a false alarm, and `scatter` is that of their ratios.
    """
    if new.spec.kind in ("trace", "profile"):
        return from_single_processes(old, new, threshold)

    paired = from_stored_pairs(old, new, threshold)
    if paired and paired.finding in CHANGES:
        return paired

    alpha = ALPHA / tests_for(benchmarks)
    step = from_steps_and_probes(old, new, history.usual, threshold, alpha, scatter)
    unpaired = with_layers_of(old, new, _with_caveats(old, new, step), threshold, alpha)
    if paired is None:
        best = unpaired
        if best.finding == "slower" and _only_machine_is_slower(old, new, history, best):
            return replace(best, finding="inconclusive", notes=(SAME_CODE, *best.notes))
    elif step.finding == "slower":
        # Pairs cannot see a slower machine. It counts if something about it changed, or on the second such night.
        note = "The baseline's code is as slow now. So the cause is the machine, a setting, or a file that is not kept."
        if beyond_code(old, new) or history.was_slow:
            best = replace(unpaired, notes=(note, *unpaired.notes))
        else:
            best = paired.with_note(f"The run took {step.ratio:.2f} times as long as usual. {note}")
    elif _layers_decide(paired, unpaired):
        best = replace(paired, finding=unpaired.finding, blame=unpaired.blame, notes=unpaired.notes)
    else:
        best = paired

    if best.finding == "inconclusive" and is_still_slow(best.ratio, history.open_ratio, threshold):
        note = "This run alone is inconclusive, but it is nearer to the earlier slowdown than to the baseline."
        return replace(best, finding="slower", notes=(note, *best.notes))
    return best


def _only_machine_is_slower(old: Result, new: Result, history: History, unpaired: Evidence) -> bool:
    """A run has no pairs, and no cause for that, if its code and its packages are those of its baseline."""
    check = new.baseline
    if not (check and check.id == old.id) or check.not_paired or beyond_code(old, new):
        return False
    return not (history.was_slow or history.open_ratio) and may_be_the_machine(old, new, history.usual, unpaired)


def _layers_decide(paired: Evidence, unpaired: Evidence) -> bool:
    """Whether only the layers' shares show a change, which is too small for these pairs but agrees with them."""
    layer_ratio = unpaired.blame.ratio
    if not (paired.finding == "inconclusive" and paired.ci95 and unpaired.finding in CHANGES and layer_ratio):
        return False
    if unpaired.estimate and unpaired.estimate.is_beyond(0, ALPHA):
        return False
    low, high = paired.ci95
    return low < layer_ratio < high and (layer_ratio > 1) == (paired.ratio > 1)


def _with_caveats(old: Result, new: Result, step: Evidence) -> Evidence:
    if not step.estimate:
        step = step.with_note("The step time has no interval, because each run used one process.")
    if new.baseline and new.baseline.id == old.id and (cause := new.baseline.not_paired):
        step = step.with_note(f"It was not measured in pairs, so a small change may be missed. {cause}")
    return step


def _described(old: Result | None, new: Result | None) -> Comparison:
    """Start a comparison with what identifies its two runs."""
    either = new or old
    assert either is not None
    changed = []
    if old and new:
        changed = [fact for facts in (workload, hardware, environment) for fact in differences(facts(old), facts(new))]
    return Comparison(
        **Benchmark.shown(either.spec).as_fields,
        settings=settings(either.spec),
        verdict="incomparable",
        old_ms=old.timing.step_ms if old and old.timing else None,
        new_ms=new.timing.step_ms if new and new.timing else None,
        old_id=old.id if old else None,
        new_id=new.id if new else None,
        differences=changed,
    )


def _tested(old: Result, new: Result, evidence: Evidence, threshold: float) -> Comparison:
    assert old.timing and new.timing
    if new.spec.kind in ("trace", "profile"):
        return replace(_described(old, new), **evidence.as_fields())
    warnings = [
        (side, code, text)
        for side, run in (("old", old), ("new", new))
        for code, text in zip_longest(run.warning_codes, run.warnings, fillvalue="unknown")
    ]
    return replace(
        _described(old, new),
        **evidence.as_fields(),
        **details(old, new, old.timing.step_ms, evidence.change_ms, threshold),
        **_warning_fields(warnings),
    )


def _untested(old: Result, new: Result, threshold: float, scatter: float) -> Comparison:
    """Compare two timings that allow no test: they are of other work, of other hardware, or of one result."""
    assert old.timing and new.timing
    comparison = _described(old, new)
    if other_work := differences(workload(old), workload(new)):
        return replace(comparison, notes=[f"The work differs in {', '.join(fact.name for fact in other_work)}."])
    estimate = of_runs(StepTimes.of(old.timing), StepTimes.of(new.timing), scatter)
    comparison = replace(
        comparison,
        ratio=new.timing.step_ms / old.timing.step_ms,
        ci95=estimate.interval() if estimate else None,
        **details(old, new, old.timing.step_ms, 0, threshold),
    )
    if old == new:
        return replace(comparison, verdict="same", notes=["Old and new are one result."])
    return replace(comparison, memory_growth=[], notes=["The hardware differs, so the ratio compares two machines."])


def _unmeasured(old: Result | None, new: Result | None) -> Comparison:
    """Compare two runs of which at least one is absent or has no timing."""
    failures = [
        (side, run.status, f"{run.status}: {run.error}")
        for side, run in (("old", old), ("new", new))
        if run and not run.timing
    ]
    comparison = replace(_described(old, new), **_warning_fields(failures))
    if not (old and new):
        return replace(comparison, verdict="added" if new else "missing")
    is_other_work = Benchmark.of(old.spec).work != Benchmark.of(new.spec).work
    verdict: Verdict
    if is_other_work and not (is_unseen(old.spec) or is_unseen(new.spec)):
        verdict = "incomparable"
    elif new.status == "cancelled":
        verdict = "missing"
    elif old.timing:
        verdict = "broken"
    else:
        verdict = "fixed" if new.timing else "incomparable"
    # A run that failed early recorded fewer facts. A missing fact is not a difference.
    changed = [fact for fact in differences(all_facts(old), all_facts(new)) if None not in (fact.old, fact.new)]
    return replace(comparison, verdict=verdict, differences=changed)


def _warning_fields(warnings: Sequence[tuple[str, str, str]]) -> dict[str, Any]:
    """Each warning is a side, a code and a text."""
    return {
        "warnings": [f"{side.title()}: {text}" for side, _, text in warnings],
        "warning_codes": [f"{side}:{code}" for side, code, _ in warnings],
    }
