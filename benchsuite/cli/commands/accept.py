"""`benchsuite accept`."""

import os
from collections.abc import Sequence

from benchsuite.cli.flags.files import with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import FILTERS, WHERE_SWEEPS_ARE, filter_of, folder_of
from benchsuite.cli.output.comparisons import skipped, threshold_of
from benchsuite.errors import UsageError, did_you_mean
from benchsuite.results.units import printable
from benchsuite.settings.table import SWITCH, Setting

EXAMPLES = """
    accept
    accept resnet50 hf_Bert
    accept --branch main --dry-run
"""
FLAGS = common(
    Setting("models", "accept the last runs of these models (default: every open regression)", "MODEL", nargs="*"),
    *FILTERS,
    Setting("--dry-run", "only list the runs", action=SWITCH),
    WHERE_SWEEPS_ARE,
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("accept", "[MODEL ...] [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    folder, wanted = folder_of(flags), [os.path.normpath(name) for name in flags.get("models", ())]

    from benchsuite.analysis.baselines import ACCEPTED, accept
    from benchsuite.analysis.index import Index
    from benchsuite.analysis.matching import last_results
    from benchsuite.analysis.verdict import against_latest
    from benchsuite.report import findings

    index = Index.of(folder, skipped)
    results = list(last_results(filter_of(flags).applied(index)))
    if not results:
        raise UsageError(f"{folder} holds no result.")
    usual = threshold_of(with_site(flags))
    thresholds = {result.id: result.baseline.threshold if result.baseline else usual for result in results}
    compared = [
        one
        for threshold in sorted(set(thresholds.values()))
        for one in against_latest(results, index, folder, threshold)
        if one.new and thresholds[one.new.id] == threshold
    ]
    models = {one.comparison.model for one in compared}
    if unknown := sorted(set(wanted) - models):
        name = unknown[0]
        raise UsageError(f"{folder} holds no result of {name!r}.{did_you_mean(name, models)}")
    labels = {}
    for _, result, comparison in compared:
        assert result is not None
        was_slower = bool(result.baseline and result.baseline.verdict == "slower")
        is_open = was_slower or comparison.regressions(["slower", "broken", "memory", "flops"])
        if comparison.accepted or not (comparison.model in wanted if wanted else is_open):
            continue
        label = findings.label(comparison)
        if result.timing:
            labels[result.id] = label
            size = f", ratio {ratio:.3f}" if (ratio := findings.size(comparison)) else ""
            found = ", ".join(dict.fromkeys([comparison.verdict, *comparison.regressions(["memory", "flops"])]))
            print(printable(f"{label}: {found}{size}, run of {result.started_at[:10]}"))
        else:
            print(printable(f"{label}: its last run has no timing, so it cannot be a baseline. Fix it first."))
    if not labels:
        print("There is nothing to accept.")
    elif "dry_run" not in flags:
        accept(folder, labels)
        print(printable(f"Accepted {len(labels)} run(s) as baselines. To undo that, edit {folder / ACCEPTED}."))
    return 0
