"""Target: each run of the zoo with -d cuda is ok with layer times, or is unsupported for a true reason.

On the null GPU, a model may also need computed values. The first argument is a results folder, and the rest go to
run.py, such as `--all` or `--suite core --slurm`. Given only a sweep's folder, it checks that sweep.
"""

import subprocess
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.pairs import ROOT, conclude, verdict

sys.path.insert(0, str(ROOT / "tests"))
from zoo_models import SHORT, fault_on_cuda, needs_values

from benchsuite.sweep.folder import SweepFolder


def outcome_of(result):
    if fault := fault_on_cuda(result):
        print(f"{result.spec.label}: {fault}")
        return "wrong"
    return "unsupported" if result.status == "unsupported" else "needs values" if needs_values(result) else "ok"


def main():
    where, flags = Path(sys.argv[1]), sys.argv[2:]
    if flags:
        command = [sys.executable, ROOT / "run.py", "-d", "cuda", *SHORT, *flags, "--results-dir", where]
        subprocess.run(command, check=False)
    folder = SweepFolder.find("latest", where) if flags else SweepFolder(where)
    outcomes = [(result.spec.model, outcome_of(result)) for result in folder.results().values()]
    models, runs = {model for model, _ in outcomes}, Counter(outcome for _, outcome in outcomes)
    whole = models - {model for model, outcome in outcomes if outcome != "ok"}
    print(f"runs: {dict(runs)}")
    is_met = not (runs["wrong"] or folder.unfinished())
    print(f"{len(whole)} of {len(models)} models are ok in all their tests: {verdict('runs', is_met)}")
    conclude()


if __name__ == "__main__":
    main()
