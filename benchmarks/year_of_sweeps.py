"""A year of nightly sweeps made of real results: its size on disk, and the memory of the commands that read it.

It makes ten real runs, unless --real names a folder of results. Writing the year takes about an hour of one core.
"""

import argparse
import random
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

from helpers.pairs import conclude, verdict
from history_scale import command
from report_scale import MODELS, benchsuite

from benchsuite.cli.output.old_sweeps import PACK_AFTER_S
from benchsuite.results import store
from benchsuite.results.store import each_result
from benchsuite.sweep.folder import SweepFolder
from benchsuite.sweep.packing import shrink
from benchsuite.sweep.plan import Entry, Plan
from benchsuite.sweep.slurm.snapshot import take_snapshot

RUNS = 144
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
    """With the files of a sweep on Slurm, `night` days ago. It is packed if it is old enough."""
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
    if not list(shrink([folder], PACK_AFTER_S, sys.exit, prune=False)):
        command(results_dir.parent, "report", folder.path, "-o", folder.report)


def disk_use(path):
    """The bytes of the blocks in use, and the number of files and folders."""
    blocks = [file.lstat().st_blocks for file in path.rglob("*")]
    return 512 * sum(blocks), len(blocks)


def write_year(folder, real_dir, nights):
    if not real_dir:
        benchsuite(folder, "run", *MODELS, "-t", "eval,train", "--results-dir", real_dir := folder / "real")
    real = [one for one in each_result(real_dir, print) if one.profile]
    layers, steps = fmean(len(one.profile.layers) for one in real), fmean(one.profile.steps for one in real)
    print(f"{len(real)} real results, with {layers:.0f} layers and {steps:.0f} profiled steps on average", flush=True)
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(write_night, folder / "results", real), range(nights)))


def measure(folder):
    results = folder / "results"
    oldest, *_, latest = sweeps = SweepFolder.all_in(results)
    (size, files), (night_size, night_files) = disk_use(results), disk_use(latest.path)
    print(f"If no night were packed: {len(sweeps) * night_size / 1e9:.1f} GB and {len(sweeps) * night_files:,} files")
    print(f"{len(sweeps)} nights: {size / 1e9:.2f} GB ({verdict('size', size < 2e9)})", end=" and ")
    print(f"{files:,} files ({verdict('files', files < 100_000)})")
    ((_, freed),) = shrink([oldest], 0, sys.exit, prune=True, dry_run=True)
    print(f"A packed night has {disk_use(oldest.path)[0] / 1e6:.1f} MB, and pruning frees {freed / 1e6:.1f} MB of it")

    shutil.rmtree(folder / "benchsuite", ignore_errors=True)  # The index.
    page = "-o", folder / "page.html"
    commands = {
        "history, with no index": ("history", results),
        "history": ("history", results),
        "compare the year with a night": ("compare", results, latest.path),
        "report a night, with the year as --baseline": ("report", latest.path, "--baseline", results, *page),
        "report a night, with --baseline latest": ("report", latest.path, *page),
        "report the year": ("report", results, *page),
        "report the year as CSV": ("report", results, "-o", folder / "year.csv"),
    }
    for title, arguments in commands.items():
        seconds, peak, _ = command(folder, *arguments)
        print(f"{title}: {seconds:.0f} s, {peak / 1e6:.0f} MB ({verdict(title, peak < 500e6)})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=Path, help="a folder of real results with profiles")
    parser.add_argument("--keep", type=Path, help="keep the year in this folder, or use the one that is there")
    parser.add_argument("--nights", type=int, default=365, help="at least 6, so that one is packed")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = (flags.keep or Path(name)).resolve()
        folder.mkdir(exist_ok=True)
        if not (folder / "results").exists():
            write_year(folder, flags.real, flags.nights)
        measure(folder)
    conclude()


if __name__ == "__main__":
    main()
