"""`benchsuite bisect`."""

from collections.abc import Sequence
from itertools import pairwise

from benchsuite.cli.flags.ab_sides import BUILD, REPO, site_defaults
from benchsuite.cli.flags.aliases import spelled_out, with_module, with_script_args
from benchsuite.cli.flags.files import merged
from benchsuite.cli.flags.parser import Parser, common
from benchsuite.cli.flags.paths import destination
from benchsuite.cli.output.comparisons import threshold_of, warn
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.settings import values
from benchsuite.settings.table import MODEL_HELP, SETTINGS, WORK, WORKERS, Setting
from benchsuite.sweep.planning import one_entry

LEAST_PAIRS = 2
EXAMPLES = """
    bisect net.py:make -t train --good v1.2 --bad HEAD
    bisect resnet50 -d cuda --package torch --good 2.11.0 --bad 2.14.1
    bisect resnet50 --repo ~/pytorch --build "pip install ." --good v2.14.1 --bad main
"""
SEARCH = common(
    Setting("model", MODEL_HELP, "MODEL", nargs="?"),
    Setting("--good", "a commit, branch, tag or version that is fast and runs", "REV"),
    Setting("--bad", "a later one that is slower, or that fails", "REV"),
    Setting("--package", "search this package's versions instead of commits", "NAME", values.package),
    REPO,
    BUILD,
    SETTINGS["threshold"],
    SETTINGS["json"].but("also write the result to this file"),
)
MEASURING = (
    SETTINGS["module"],
    *WORK,
    *WORKERS,
    SETTINGS["processes"].but(f"the least number of pairs in each comparison (default: {LEAST_PAIRS})"),
    SETTINGS["steps"].but("steps per side in each pair (default: as many as take about two seconds)"),
    SETTINGS["budget_s"].but("make each pair shorter than two seconds"),
    SETTINGS["profile"].but("also time the layers (default), or only the whole step", common=False),
    SETTINGS["results_dir"].but("has no effect, because bisect stores no results"),
)


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        "bisect",
        "MODEL [flags] --good REV --bad REV [-- ARGS]",
        EXAMPLES,
        {"the search": SEARCH, "what to run": MEASURING},
    )
    flags = with_module(parser.read(list(spelled_out(with_script_args(arguments)))), "model")
    if not flags.get("model"):
        raise UsageError("Name a model or a script.")
    if not ("good" in flags and "bad" in flags):
        raise UsageError("Give both ends of the search: --good and --bad.")
    for key in {"repo", "build"} & flags.keys() if "package" in flags else ():
        raise UsageError(f"--{key} is for commits, so it cannot go with --package.")
    json_file, settings = destination(flags.get("json")), merged(site_defaults(), flags)

    from benchsuite.pairing.bisection import bisect
    from benchsuite.pairing.trials import Subject
    from benchsuite.report.text.comparison import bisection_text
    from benchsuite.results import store
    from benchsuite.sweep.planning import check_ranks
    from benchsuite.versions import git, installs
    from benchsuite.versions.choosing import repository_for

    entry, top = one_entry(flags["model"], settings, flags, "That"), None
    check_ranks([entry], on_slurm=False)
    if entry.unsupported:
        raise BenchsuiteError(entry.unsupported)
    if "package" in flags:
        versions = installs.versions_between(flags["package"], flags["good"], flags["bad"])
        good, bad, parents = versions[0], versions[-1], {later: [earlier] for earlier, later in pairwise(versions)}
    else:
        top = repository_for(flags["model"], entry.model_file, flags.get("repo"))
        good, bad = git.resolve(top, flags["good"]), git.resolve(top, flags["bad"])
        parents = git.commits_between(top, good, bad)
    subject = Subject(
        spec=entry.spec,
        model_file=entry.model_file,
        good=good,
        bad=bad,
        threshold=threshold_of(settings),
        least_pairs=max(flags.get("processes", 0), LEAST_PAIRS),
        repository=top,
        build=flags.get("build"),
        package=flags.get("package"),
    )
    try:
        found = bisect(subject, parents, warn)
    except KeyboardInterrupt:
        warn("The same command resumes the search.")
        raise
    files = git.files_of(top, found.first_bad) if top and found.first_bad else []
    print(bisection_text(found, lambda name: git.subject_of(top, name) if top else f"of {subject.package}", files))
    if json_file:
        store.export_one(json_file, found)
    return 0 if found.range else 1
