"""`benchsuite ab`."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from benchsuite.cli.flags.ab_sides import entries_of, read_flags, site_defaults
from benchsuite.cli.flags.files import merged, results_dir
from benchsuite.cli.output.comparisons import Outputs, warn
from benchsuite.errors import BenchsuiteError
from benchsuite.results.comparison import Comparison
from benchsuite.sweep.planning import slurm_of

if TYPE_CHECKING:
    from benchsuite.sweep.plan import Entry, SlurmOptions

# In the results folder. It is hidden, because the results of these jobs are not ordinary runs.
JOBS_FOLDER = ".ab"


def main(arguments: Sequence[str]) -> int:
    comparisons, outputs = measure(arguments)

    from benchsuite.report.text.comparison import ab_text, comparison_text
    from benchsuite.report.text.suite import suite_of

    suite = suite_of(comparisons)
    if len(comparisons) > 1:
        print(comparison_text(comparisons, outputs.threshold, suite))
    elif comparisons[0].pairs:
        print(ab_text(comparisons[0], outputs.threshold))
    status = outputs.write(comparisons, suite)
    if len(comparisons) == 1 and not comparisons[0].pairs:
        raise BenchsuiteError(comparisons[0].warnings[0])
    return status or int(not all(comparison.pairs for comparison in comparisons))


def measure(arguments: Sequence[str]) -> tuple[list[Comparison], Outputs]:
    """Returns a comparison for each model, and the files that are still to be written."""
    flags = read_flags(arguments)
    settings = merged(site_defaults(), flags)
    outputs, slurm, where = Outputs(flags, settings), slurm_of(settings, flags), results_dir(settings).absolute()

    from benchsuite.versions.choosing import Versions

    with Versions(warn) as versions:
        entries = entries_of(flags, outputs.threshold, versions, warn)
        return _on_slurm(entries, slurm, where / JOBS_FOLDER) if slurm else _here(entries, where), outputs


def _here(entries: "Sequence[Entry]", where: Path) -> list[Comparison]:
    from benchsuite.pairing import ab
    from benchsuite.results.store import new_id
    from benchsuite.runner.launch.pool import Pool
    from benchsuite.runner.launch.side import SideFailed

    comparisons = []
    with Pool() as pool:
        for number, entry in enumerate(entries, 1):
            assert entry.ab is not None
            if len(entries) > 1:
                warn(f"[{number}/{len(entries)}] {entry.spec.label}")
            (folder := where / f"ab-{new_id()}").mkdir(parents=True)
            logs, failed = (folder / "a.log", folder / "b.log"), False
            try:
                comparisons.append(ab.measure(entry.ab, logs, pool, warn).comparison)
            except SideFailed as error:
                comparisons.append(ab.unmeasured(entry.ab, error))
                failed = True
            finally:
                with suppress(OSError):
                    folder.rmdir() if failed else shutil.rmtree(folder)
    return comparisons


def _on_slurm(entries: "list[Entry]", slurm: "SlurmOptions", where: Path) -> list[Comparison]:
    """The jobs need this process's checkouts, so they are cancelled if it is interrupted."""
    from benchsuite.cli.output.progress import Display
    from benchsuite.cli.output.sweeps import Printer
    from benchsuite.pairing.ab import unmeasured
    from benchsuite.results.store import stored_comparisons
    from benchsuite.sweep import control
    from benchsuite.sweep.plan import plan_of
    from benchsuite.sweep.private import forget_secrets

    executor = control.prepare(plan_of(entries, slurm), where, Printer())
    assert executor is not None
    folder = executor.folder
    try:
        with Display(folder, brief=True, layers=False) as display:
            control.run(executor, display)
    except BaseException:
        control.cancel(folder)
        raise
    finally:
        forget_secrets(folder)
    comparisons, results = [], folder.results()
    for index, entry in enumerate(entries):
        assert entry.ab is not None
        if folder.comparison_path(index).exists():
            comparisons += stored_comparisons(folder.comparison_path(index))
        else:
            cause = f"{results[index].status}: {results[index].error}" if index in results else "it has no result"
            comparisons.append(unmeasured(entry.ab, BenchsuiteError(f"The job of {entry.spec.label} ended: {cause}")))
    if all(comparison.pairs for comparison in comparisons):
        shutil.rmtree(folder.path, ignore_errors=True)
        with suppress(OSError):
            where.rmdir()
    return comparisons
