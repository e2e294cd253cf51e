"""`benchsuite compare`."""

from collections.abc import Sequence

from benchsuite.cli.flags.files import with_site
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import WHERE_SWEEPS_ARE, stored_path
from benchsuite.cli.output.comparisons import Outputs, skipped
from benchsuite.settings.table import SETTINGS, Setting

EXAMPLES = """
    compare old.json new.json
    compare results/20260101-020000-1a2b3c4d latest --threshold 5%
    compare main/ branch/ --markdown comment.md
"""
FLAGS = common(
    Setting("old", "a result file, a folder of results, a sweep's id, or `latest`", "OLD"),
    Setting("new", "the results to compare with OLD, in any of the same forms", "NEW"),
    SETTINGS["threshold"],
    SETTINGS["json"].but("also write the list of comparisons to this file"),
    Setting("--markdown", "also write the comparison as Markdown, for a pull request", "FILE"),
    SETTINGS["junit"],
    SETTINGS["fail_on"],
    WHERE_SWEEPS_ARE,
)


def main(arguments: Sequence[str]) -> int:
    flags = Parser("compare", "OLD NEW [flags]", EXAMPLES, {"arguments": FLAGS}).read(arguments)
    outputs = Outputs(flags, with_site(flags))

    from benchsuite.analysis.matching import latest_in, matched
    from benchsuite.analysis.verdict import compare
    from benchsuite.report.text.comparison import comparison_text

    old, new = (latest_in(stored_path(flags[side], flags), skipped) for side in ("old", "new"))
    comparisons = compare(matched(old, new), outputs.threshold)
    print(comparison_text(comparisons, outputs.threshold))
    return outputs.write(comparisons) or int(not any(comparison.new_ms for comparison in comparisons))
