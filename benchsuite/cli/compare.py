"""`benchsuite compare`."""

from collections.abc import Sequence

from benchsuite.cli.comparing import add_threshold, export, status_of, stored_results, threshold_of
from benchsuite.cli.parsing import Parser
from benchsuite.cli.settings import destination, merged, site_settings
from benchsuite.results.atomic import write_output


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare")
    parser.add_argument("old", metavar="OLD", help="a result file, a folder of results, a sweep's id, or `latest`")
    parser.add_argument("new", metavar="NEW", help="likewise")
    add_threshold(parser.add_argument)
    parser.add_argument("--json", metavar="FILE", help="also write the list of comparisons here")
    parser.add_argument("--markdown", metavar="FILE", help="also write the report here, for a pull request")
    parser.add_argument("--results-dir", metavar="DIR", help="where to look for a sweep's id (default: results)")
    given = parser.read(arguments)
    json_file, markdown_file = destination(given.json), destination(given.markdown, "--markdown")
    threshold = threshold_of(merged(site_settings(), vars(given)))

    from benchsuite.analysis.matching import matched
    from benchsuite.analysis.stored import compare
    from benchsuite.report.comparison import comparison_text
    from benchsuite.report.markdown import comparison_markdown

    old, new = (stored_results(name, given.results_dir) for name in (given.old, given.new))
    comparisons = compare(matched(old, new), threshold)
    print(comparison_text(comparisons, threshold))
    export(json_file, comparisons)
    if markdown_file:
        write_output(markdown_file, comparison_markdown(comparisons, threshold).encode())
    return status_of(comparisons) or int(not any(comparison.new_ms for comparison in comparisons))
