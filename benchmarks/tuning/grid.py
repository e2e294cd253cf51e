"""Times every combination of a script's candidates at the same precision. Target: `tune` reaches 90% of the best gain.

    grid.py FOLDER NAME ...

FOLDER is that of gains.py, and each NAME is a script as that printed it. The best of a grid is partly luck, so its best
three are timed again, and the best of those is then compared with `tune`'s lines in new processes.
"""

import json
import sys
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from pasting import speedups

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.pairs import conclude, verdict

from benchsuite.profiler.advice.candidates import candidates_for
from benchsuite.profiler.advice.findings import ProfiledRun
from benchsuite.results import store

AT_ONCE, FINALISTS, ROUNDS = 12, 3, 3


def grid_of(result):
    groups = {}
    for candidate in candidates_for(ProfiledRun(result.profile, result)):
        if not candidate.lowers_precision:
            groups.setdefault(candidate.group, [None]).append(candidate.how)
    return [tuple(filter(None, hows)) for hows in product(*groups.values())]


def compared(found):
    """The speed-up of `tune`, and that of the grid."""
    [result], (script, *arguments) = store.read(Path(found["result"])), found["command"]

    def timed(variants):
        return speedups(Path(script), arguments, result.script.models, variants)[1]

    def ranked(variants):
        parts = (variants[at : at + AT_ONCE] for at in range(0, len(variants), AT_ONCE))
        return [
            hows for _, hows in sorted(zip([each for part in parts for each in timed(part)], variants, strict=True))
        ]

    grid = grid_of(result)
    best, tuned = ranked(ranked(grid)[-FINALISTS:])[-1], tuple(change.how for change in result.tuning.changes)
    print(f"The best of {len(grid)} is {best}, and `tune` chose {tuned}", flush=True)
    return [geometric_mean(each) for each in zip(*(timed([tuned, best]) for _ in range(ROUNDS)), strict=True)]


def main():
    found, rows = json.loads(Path(sys.argv[1], "gains.json").read_text()), []
    for name in sys.argv[2:]:
        rows.append(compared(found[name]))
        print(f"{name}: tune {rows[-1][0]:.2f}×, grid {rows[-1][1]:.2f}×", flush=True)
    tuned, best = map(geometric_mean, zip(*rows, strict=True))
    print(
        f"`tune` reaches {(tuned - 1) / (best - 1):.0%} of the gain: {verdict('grid', tuned - 1 >= 0.9 * (best - 1))}"
    )
    conclude()


if __name__ == "__main__":
    main()
