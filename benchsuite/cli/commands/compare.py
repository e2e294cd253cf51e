"""`benchsuite compare`."""

from collections.abc import Sequence

from benchsuite.cli.flags.files import with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import WHERE_SWEEPS_ARE, stored_path
from benchsuite.cli.output.comparisons import Outputs, skipped
from benchsuite.document.blocks import Prose
from benchsuite.errors import UsageError
from benchsuite.settings.table import SETTINGS, Setting

EXAMPLES = """
    compare old.json new.json
    compare results/20260101-020000-1a2b3c4d latest --threshold 5%
    compare main/ branch/ --markdown comment.md
    compare a100/ h100/ b200/
"""
FLAGS = common(
    Setting("old", "a result file, a folder of results, a sweep's id, or `latest`", "OLD"),
    Setting("new", "the results to compare with OLD, in any of the same forms", "NEW"),
    Setting("more", "further results, to put side by side with those two", "MORE", nargs="*"),
    SETTINGS["threshold"],
    SETTINGS["json"].but("also write the list of comparisons to this file"),
    Setting("--markdown", "also write the comparison as Markdown, for a pull request", "FILE"),
    SETTINGS["junit"],
    SETTINGS["fail_on"],
    WHERE_SWEEPS_ARE,
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("compare", "OLD NEW [MORE ...] [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    outputs = Outputs(flags, with_site(flags))
    paths = [flags["old"], flags["new"], *flags.get("more", ())]
    if len(paths) > 2 and (unused := {"json", "junit", "fail_on", "threshold"} & flags.keys()):
        raise UsageError(f"{SETTINGS[min(unused)].flag} is for the verdicts of two sides, and there are {len(paths)}.")

    from benchsuite.analysis.matching import latest_in, matched
    from benchsuite.analysis.verdict import compare
    from benchsuite.document.markdown import as_markdown
    from benchsuite.document.text import as_text
    from benchsuite.report.text.comparison import comparison_text
    from benchsuite.report.text.suite import Suite, mean_speedup, named_sides

    sides = [latest_in(stored_path(path, flags), skipped) for path in paths]
    names = named_sides([(path, side.values()) for path, side in zip(paths, sides, strict=True)])
    if len(sides) > 2:
        table = Suite.of_results(names, [list(side.values()) for side in sides])
        print(as_text(table.section(each_run=True)))
        outputs.write_markdown(as_markdown(Prose("Benchmarks"), table.section(each_run=True), level=3))
        return int(not all(map(mean_speedup, table.sides[1:])))
    matches = matched(*sides)
    comparisons = compare(matches, outputs.threshold)
    suite = Suite.of_comparisons(names, ((*match, one) for match, one in zip(matches, comparisons, strict=True)))
    print(comparison_text(comparisons, outputs.threshold, suite))
    return outputs.write(comparisons, suite) or int(not any(comparison.new_ms for comparison in comparisons))
