"""What `tune` found, for every format."""

import shlex

from benchsuite.document.blocks import Block, Bullets, Facts, Notes, Paragraph, Preformatted, Section
from benchsuite.document.text import as_text
from benchsuite.results.result import Result
from benchsuite.results.tuning import TIME_IS_UP, Answer, Tuning
from benchsuite.results.units import scaled


def _headline(answer: Answer) -> str:
    assert answer.ci95 and answer.step_ms
    (low, high), (before_ms, after_ms) = answer.ci95, answer.step_ms
    interval = f"95% interval {low:.2f} to {high:.2f}, from {answer.pairs} fresh pairs"
    return f"{answer.speedup:.2f}× as fast ({interval}): {before_ms:,.4g} → {after_ms:,.4g} ms"


def _changes(answer: Answer, printed: set[str]) -> Preformatted:
    lines = []
    for change in sorted(answer.changes, key=lambda change: -change.speedup):
        is_new = change.how not in printed
        without = f", measured without {' and '.join(change.measured_without)}" * bool(change.measured_without)
        lines.append(f"  {change.speedup:.2f}×  {change.name}{without if is_new else ', as above'}")
        lines += (f"           {line}" for line in change.how.splitlines() if is_new)
    return Preformatted("\n".join(lines))


def _costs(answer: Answer, printed: set[str]) -> list[str]:
    costs = []
    if answer.compile_s:
        repaid = f", which {answer.repaid_after_steps:,} steps repay" if answer.repaid_after_steps else ""
        costs.append(f"Compiling took {answer.compile_s:,.0f} s{repaid}")
    if answer.peak_bytes and answer.peak_bytes[1] > 1.05 * answer.peak_bytes[0]:
        costs.append(f"The peak of memory goes from {' to '.join(scaled(each, 'B') for each in answer.peak_bytes)}")
    if answer.other_random_numbers:
        costs.append("The same seed may give other random numbers")
    return [*costs, *(change.caution for change in answer.changes if change.caution and change.how not in printed)]


def _answer(title: str, answer: Answer, printed: set[str]) -> Section:
    facts: dict[str, str | list[str]] = {
        "Flags": shlex.join(answer.flags),
        "Gains": ", ".join(f"{gain.kind} {gain.ms:,.3g} ms" for gain in answer.gains),
        "Costs": _costs(answer, printed),
        "Checked": answer.checked or "nothing, because no change touches the arithmetic",
    }
    shown = Facts({label: value for label, value in facts.items() if value})
    return Section("", [Paragraph(f"{title}: {_headline(answer)}"), _changes(answer, printed), shown])


def tuning_blocks(tuning: Tuning) -> list[Block]:
    blocks: list[Block] = [Paragraph("At the same precision, no change was proved to be faster.")]
    if tuning.changes:
        blocks = [_answer("At the same precision", tuning, set())]
    if lower := tuning.lower_precision:
        blocks.append(_answer("At a lower precision", lower, {change.how for change in tuning.changes}))
    used = {change.name for answer in (tuning, lower) if answer for change in answer.changes}
    unused = {
        each.name: each
        for each in sorted(tuning.tried, key=lambda each: bool(each.speedup))  # A measured trial replaces any other.
        if each.rejected and each.name not in used
    }
    skipped = [name for name, each in unused.items() if each.rejected == TIME_IS_UP and not each.speedup]
    in_vain = [
        f"{name}{f' ({each.speedup:.2f}×)' if each.speedup else ''}: {each.rejected}"
        for name, each in unused.items()
        if name not in skipped
    ]
    if in_vain:
        blocks.append(Section("Tried in vain", [Bullets(in_vain)], is_minor=True))
    return [*blocks, Notes([f"Not measured: {', '.join(skipped)}."] * bool(skipped) + tuning.notes)]


def tuning_text(result: Result) -> str:
    assert result.tuning is not None
    minutes, seconds = divmod(round(result.tuning.seconds), 60)
    return as_text(Paragraph(f"Tuned {result.spec.label} in {minutes}:{seconds:02}."), *tuning_blocks(result.tuning))
