"""Targets: of 40 searches among candidates that change nothing, at most one finds a win. No wrong candidate is kept."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers.pairs import ROOT, conclude, verdict

sys.path.insert(0, str(ROOT / "tests"))
from tunable import SCRIPT, WRONG, tuned, variable

SEARCHES, CANDIDATES = 40, 3
# Real work, which has the machine's noise.
WORKING = SCRIPT.replace("time.sleep(0.004 + 0.004 * slow)", "torch.ones(2**21).sin().sum()")


def search(candidates, script=SCRIPT):
    with tempfile.TemporaryDirectory() as folder:
        return tuned(Path(folder), candidates, script)


def main():
    tried = search(list(map(variable, WRONG))).tried
    caught = sum(bool(each.speedup and each.speedup > 1.2 and each.rejected) for each in tried)
    print(f"{caught} of {len(WRONG)} fast but wrong candidates are rejected: {verdict('wrong', caught == len(WRONG))}")
    idle = [replace(variable(f"NOTHING_{number}"), settings={}, is_exact=True) for number in range(CANDIDATES)]
    wins = 0
    for number in range(1, SEARCHES + 1):
        wins += bool(search(idle, WORKING).flags)
        print(f"{wins} false win(s) in {number} searches", flush=True)
    print(verdict("false wins", wins <= 1))
    conclude()


if __name__ == "__main__":
    main()
