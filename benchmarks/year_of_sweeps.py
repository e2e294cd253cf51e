"""A year of nightly sweeps made of real results: its size on disk, and the memory of the commands that read it.

With no argument, it makes ten real runs. Or give it a folder with real results.
"""

import os
import random
import shutil
import sys
import tempfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import cycle, islice
from pathlib import Path

from helpers.pairs import conclude, verdict
from history_scale import command
from report_scale import MODELS, benchsuite

from benchsuite.cli.output.old_sweeps import PACK_AFTER_S
from benchsuite.results import store
from benchsuite.results.gather import gather
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.plan import Entry, Plan
from benchsuite.sweep.pruning import shrink
from benchsuite.sweep.slurm.snapshot import take_snapshot

RUNS, NIGHTS, PRUNED_SAMPLE = 144, int(os.environ.get("NIGHTS", "365")), 3
# A job of a Slurm sweep leaves about this much in its two logs and its two pickles.
JOB_FILES = {"log.out": 900, "log.err": 0, "submitted.pkl": 900, "result.pkl": 30}


def varied(result, name, started, draw):
    """Each result is compressed alone, so the numbers that the copies share do not make the year smaller."""
    factor, timing, samples = draw.lognormvariate(0, 0.01), result.timing, result.layer_samples
    rows = [[round(ms * draw.uniform(0.98, 1.02), 6) for ms in row] for row in samples.self_ms]
    steps = [[round(ms * factor, 6) for ms in row] for row in timing.samples_ms]
    return replace(
        result,
        id=store.new_id(),
        started_at=started.isoformat(),
        spec=replace(result.spec, model=name),
        timing=replace(timing, median_ms=timing.median_ms * factor, samples_ms=steps),
        layer_samples=replace(samples, self_ms=rows),
    )


def write_night(results_dir, real, night):
    """With the files of a sweep on Slurm. Its oldest night is `NIGHTS` - 1."""
    draw, started = random.Random(night), datetime.now(UTC) - timedelta(days=night, minutes=-600)
    runs = [varied(one, f"net{at}", started, draw) for at, one in enumerate(islice(cycle(real), RUNS))]
    entries = [Entry(spec=one.spec, cpus=1, memory_gb=1, minutes=1) for one in runs]
    unknown = {"torch": None, "git_commit": None, "assets": "", "slurm": None}
    plan = Plan(schema_version=1, id=f"{started:%Y%m%d}-a", created_at=started.isoformat(), entries=entries, **unknown)
    folder = SweepFolder.create(results_dir, plan)
    take_snapshot(folder)
    folder.slurm.mkdir()
    for index, result in enumerate(runs):
        folder.store(index, result)
        for name, size in JOB_FILES.items():
            (folder.slurm / f"{index}_{name}").write_text(f"{draw.random()} {draw.random()}".ljust(size)[:size])
    return folder


def disk_use(path):
    """The bytes of the blocks in use, and the number of files and folders."""
    blocks = [file.lstat().st_blocks for file in path.rglob("*")]
    return 512 * sum(blocks), len(blocks)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not sys.argv[1:]:
            benchsuite(folder, "run", *MODELS, "-t", "eval,train", "--results-dir", "real")
        real = [one for one in gather(Path(sys.argv[1]) if sys.argv[1:] else folder / "real", print) if one.profile]
        layers, steps = (
            sum(map(of, real)) / len(real)
            for of in (lambda one: len(one.profile.layers), lambda one: one.profile.steps)
        )
        print(f"{len(real)} real results, with {layers:.0f} layers and {steps:.0f} profiled steps on average")
        results = folder / "results"
        for night in reversed(range(NIGHTS)):
            sweep = write_night(results, real, night)
            if not list(shrink([sweep], PACK_AFTER_S, sys.exit, prune=False)):
                command(folder, "report", sweep.path, "-o", sweep.report)
                loose = disk_use(sweep.path)
        size, files = disk_use(results)
        print(f"Never packed, from one night: {NIGHTS * loose[0] / 1e9:.1f} GB and {NIGHTS * loose[1]:,} files")
        print(f"Packed: {size / 1e9:.2f} GB ({verdict('size', size < 2e9)})", end=" and ")
        print(f"{files:,} files ({verdict('files', files < 100_000)})")

        shutil.rmtree(folder / "benchsuite")  # The index.
        page = "-o", folder / "page.html"
        commands = {
            "history, with no index": ("history", results),
            "history": ("history", results),
            "compare the year with a night": ("compare", results, sweep.path),
            "report a night with --baseline the year": ("report", sweep.path, "--baseline", results, *page),
            "report a night with --baseline latest": ("report", sweep.path, *page),
            "report the year": ("report", results, *page),
            "report the year as CSV": ("report", results, "-o", folder / "year.csv"),
        }
        for title, arguments in commands.items():
            seconds, peak, _ = command(folder, *arguments)
            print(f"{title}: {seconds:.0f} s, {peak / 1e6:.0f} MB ({verdict(title, peak < 500e6)})", flush=True)
        oldest = SweepFolder.all_in(results)[:PRUNED_SAMPLE]
        before = sum(disk_use(one.path)[0] for one in oldest)
        freed = sum(freed for _, freed in shrink(oldest, 0, sys.exit, prune=True))
        print(f"Pruning frees {freed / before:.0%} of a packed night")
    conclude()


if __name__ == "__main__":
    main()
