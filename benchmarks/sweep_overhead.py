"""What each additional run of a local sweep costs beyond building and stepping its model. Target on a CPU: under 1 s.

The runs have the default three processes and a profile. The model is so small that all its time is counted as cost.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from helpers.pairs import ROOT, conclude, interleave, seconds, verdict

MODEL = "import torch\n\ndef make(batch_size):\n    return torch.nn.Linear(4, 4), torch.ones(batch_size, 4)\n"
FURTHER = 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", "--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.py").write_text(MODEL)

        def sweep(runs):
            sizes = ",".join(map(str, range(1, runs + 1)))
            command = [sys.executable, ROOT / "run.py", "tiny.py:make", "--bs", sizes, "--warmup", "1", "--steps", "3"]
            command += ["-d", flags.device]
            return lambda: seconds(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))

        measured = interleave({"one": sweep(1), "many": sweep(1 + FURTHER)}, flags.rounds)
    each_s = median((many - one) / FURTHER for one, many in zip(measured["one"], measured["many"], strict=True))
    print(f"a run in a fresh interpreter: {median(measured['one']):.1f} s")
    outcome = verdict("further run", each_s < 1) if flags.device == "cpu" else "no target"
    print(f"each additional run: {each_s:.2f} s: {outcome}")
    conclude()


if __name__ == "__main__":
    main()
