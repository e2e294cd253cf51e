"""Runs each model of the zoo in each mode, and writes the table in docs/models/modes.csv.

Target: each run is ok, or unsupported with a reason. It takes hours. Only the table's empty cells are run, so you can
stop it and start it again. Named models are run again in any case. To use two cores, start it twice, with `--part 1/2`
and `--part 2/2`, each under `taskset`.
"""

import argparse
import csv
import os
import subprocess
import sys
from pathlib import Path
from tempfile import gettempdir

sys.path.insert(0, str(Path(__file__).parents[1]))

import skimage.data
from filelock import FileLock
from helpers.pairs import ROOT, conclude, verdict

from benchsuite.results.store import read_checked
from benchsuite.zoo import registry
from benchsuite.zoo.datasets import IMAGENETTE

TABLE = ROOT / "docs/models/modes.csv"
PHOTOGRAPH = Path(skimage.data.__file__).with_name("astronaut.png")
ONE_STEP = "--weights random --data synthetic --threads 1 --processes 1 --warmup 1 --steps 1"
MODES = {
    "compile": "--compile --timeout 3000",
    "bf16": "--precision bf16 --accuracy --bs 1 --warmup 0 --no-profile --timeout 9000",
    "auto": "--bs auto --no-profile --timeout 120",
}
HEADER = ["model", "--compile", "bf16 with --accuracy", "--bs auto"]
NOT_RUN = "not run"
NOTABLE_WARNINGS = {"not_compiled", "recompiled", "incomplete_profile", "accuracy", "loss_not_finite"}


def read_table():
    rows = csv.reader(TABLE.read_text().splitlines()[1:])
    stored = {name: dict(zip(MODES, cells, strict=True)) for name, *cells in rows}
    return {name: stored.get(name, dict.fromkeys(MODES, NOT_RUN)) for name in registry.names()}


def write_cell(name, mode, text):
    with FileLock(Path(gettempdir(), "benchsuite-modes.lock")):
        table = read_table()
        table[name][mode] = text
        with TABLE.open("w") as file:
            rows = ([model, *cells.values()] for model, cells in table.items())
            csv.writer(file, lineterminator="\n").writerows([HEADER, *rows])


def cell(result):
    if result.status != "ok":
        return f"{result.status}: {result.error.partition(' (log: ')[0]}"
    facts = ["ok"]
    if result.compilation:
        facts.append(f"{result.compilation.graph_breaks} graph break(s)")
    if result.accuracy and result.accuracy.cosine is not None:
        facts.append(f"cosine {result.accuracy.cosine:.4f}")
    if result.batch_search:
        facts.append(f"{result.spec.batch_size:,} ({result.batch_search.limit})")
    return ", ".join(facts + [f"warning {code}" for code in sorted(NOTABLE_WARNINGS & set(result.warning_codes))])


def run(name, mode, folder):
    file = folder / f"{name}-{mode}.json"
    file.unlink(missing_ok=True)
    command = [sys.executable, ROOT / "run.py", name, *ONE_STEP.split(), *MODES[mode].split(), "--json", file]
    if mode == "bf16" and registry.needs_of(name).dataset == IMAGENETTE:
        command += ["--data", PHOTOGRAPH]  # With other data, the check would run 64 batches.
    env = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    subprocess.run([*command, "--results-dir", folder], env=env, capture_output=True, check=False)
    (result,) = read_checked(file)
    write_cell(name, mode, text := cell(result))
    print(f"{name} {mode}, {result.duration_s:.0f} s: {text}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--part", default="1/1")
    flags = parser.parse_args()
    flags.folder.mkdir(parents=True, exist_ok=True)
    part, parts = map(int, flags.part.split("/"))
    smallest_first = sorted(registry.names(), key=lambda name: registry.metadata_of(name).parameters or 0)
    for name in (flags.models or smallest_first)[part - 1 :: parts]:
        for mode in flags.modes:
            if flags.models or read_table()[name][mode] == NOT_RUN:
                run(name, mode, flags.folder)
    for mode in flags.modes:
        cells = [row[mode] for row in read_table().values()]
        ok, unsupported = (sum(text.startswith(status) for text in cells) for status in ("ok", "unsupported"))
        met = verdict(mode, ok + unsupported == len(cells))
        print(f"{mode}: {ok} ok and {unsupported} unsupported, of {len(cells)}: {met}")
    conclude()


if __name__ == "__main__":
    main()
