"""Tunes 12 scripts, and times each gain again in plain processes, with the printed lines pasted in.

Targets: a geometric mean of 1.5× at the same precision, and twice the gain of torch.compile alone; 2.2× at a lower
precision; no script gets slower; the interval holds the repeated ratio in 10; a median of 5 minutes; and the first
advice is a change that `tune` keeps in 9.

    gains.py FOLDER "SCRIPT.py ARGS" ...

Give at least four scripts of other people. Each runs in its own folder, which the plain processes may write to. Eight
more come from workloads.py. The answers are kept in FOLDER, so the benchmark goes on where it was stopped.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

import workloads
from pasting import speedups

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.pairs import conclude, verdict

from benchsuite import load_profile

# The processes for the first answer, whose interval is judged, and for the rest.
ROUNDS, ROUNDS_OF_REST = 5, 2


def measured(script, arguments, folder):
    command = [sys.executable, "-m", "benchsuite", "tune", script.name, "--results-dir", folder / script.stem]
    # An empty cache, so that the time is that of a first search.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        if not any((folder / script.stem).glob("*/0*.json")):
            subprocess.run([*command, "--", *arguments], cwd=script.parent, check=True)
        file = max((folder / script.stem).glob("*/0*.json"))
        result = json.loads(file.read_text())
        tuning, models = result["tuning"], result["script"]["models"]
        answers = {"same": tuning, "lower": tuning["lower_precision"] or tuning}
        lines = {name: [change["how"] for change in answer["changes"]] for name, answer in answers.items()}
        lines["compile"] = [f"{name}.compile()" for name in models]
        repeated, steps_ms = {name: [] for name in lines}, []
        for number in range(ROUNDS if lines["same"] else ROUNDS_OF_REST):
            names = list(lines) if number < ROUNDS_OF_REST else ["same"]
            step_ms, found = speedups(script, arguments, models, [lines[name] for name in names])
            steps_ms.append(step_ms)
            for name, speedup in zip(names, found, strict=True):
                repeated[name].append(speedup)
    advice = load_profile(file).advise().findings
    return {
        "repeated": {name: geometric_mean(each) for name, each in repeated.items()},
        "step_ms": median(steps_ms),
        "command": [str(script), *arguments],
        "result": str(file),
        "tuning": tuning,
        "advice_is_kept": bool(advice) and advice[0].how in lines["same"] + lines["lower"],
    }


def report(found):
    for name, each in found.items():
        tuning, repeated = each["tuning"], each["repeated"]
        interval = " to ".join(f"{end:.2f}" for end in tuning["ci95"] or ())
        print(
            f"{name}: {each['step_ms']:.0f} ms; said {tuning['speedup']:.2f} ({interval}), repeated"
            f" {repeated['same']:.2f}; lower {repeated['lower']:.2f}; compile {repeated['compile']:.2f};"
            f" {tuning['seconds']:.0f} s; first advice kept: {each['advice_is_kept']}"
        )
    rows = list(found.values())
    same, lower, alone = (geometric_mean(row["repeated"][key] for row in rows) for key in ("same", "lower", "compile"))
    print(f"Same precision: {same:.2f}×, {verdict('gain', same >= 1.5)}")
    print(f"torch.compile alone: {alone:.2f}×, {verdict('twice its gain', same - 1 >= 2 * (alone - 1))}")
    print(f"Lower precision: {lower:.2f}×, {verdict('lower precision', lower >= 2.2)}")
    least = min(row["repeated"][key] for row in rows for key in ("same", "lower"))
    print(f"The least gain is {least:.2f}×: {verdict('none slower', least >= 1)}")
    intervals = [(row["tuning"]["ci95"] or (1, 1), row["repeated"]["same"]) for row in rows]
    held = sum(low <= ratio <= high for (low, high), ratio in intervals)
    print(f"The interval holds the repeated ratio in {held} of {len(rows)}: {verdict('intervals', held >= 10)}")
    seconds = median(row["tuning"]["seconds"] for row in rows if row["step_ms"] < 300)
    print(f"The median search takes {seconds:.0f} s: {verdict('time', seconds <= 300)}")
    kept = sum(row["advice_is_kept"] for row in rows)
    print(f"The first advice is kept in {kept} of {len(rows)}: {verdict('advice', kept >= 9)}")


def main():
    (folder := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    scripts = [(Path(words[0]).resolve(), words[1:]) for words in map(shlex.split, sys.argv[2:])]
    file = folder / "gains.json"
    found = json.loads(file.read_text()) if file.exists() else {}
    for script, arguments in [*scripts, *((each, []) for each in workloads.write(folder))]:
        if (name := f"{script.parent.name}/{script.stem}") not in found:
            found[name] = measured(script, arguments, folder / script.parent.name)
            file.write_text(json.dumps(found))
    report(found)
    conclude()


if __name__ == "__main__":
    main()
