"""Records the trials that regressions.py scores, with the real commands. What is already recorded is kept."""

import json
import random
import shutil
import subprocess
import sys
import time

from helpers.pairs import ROOT

MODELS = {"resnet": "eval", "mobilenet": "eval", "transformer": "train"}
SHARES = (0.02, 0.05, 0.1)
# The extra work in each night or trial, as a share of the step, in recording order. A night runs every model once.
_ADDED = (0.05, 0.02, 0.05, 0.1) * 3 + (0.05, 0.05)
NIGHTS = [share for added in _ADDED for share in (0, added)] + [0]
AB_TRIALS = [0, 0.05, 0, 0, 0.05, 0, 0.02, 0, 0.05, 0, 0, 0.05, 0, 0.1, 0, 0, 0.05] * 4
# Identical sides use up most of any budget, and the error rate does not depend on its size.
IDENTICAL_BUDGET_S = 45


class Recorder:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("nightly.py", "plain.py", "slowed.py"):
            shutil.copy(ROOT / "benchmarks" / "helpers" / "extra_work.py", folder / name)
        sizes = folder / "sizes.json"
        if not sizes.exists():
            script = f"import json, plain; print(json.dumps({{n: plain.calibrate(n, {SHARES}) for n in {[*MODELS]}}}))"
            sizes.write_text(self.python("-c", script).stdout)
        self.sizes = json.loads(sizes.read_text())

    def python(self, *arguments, statuses=(0, 3)):
        command = ["env", f"PYTHONPATH={ROOT}", sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
        if done.returncode not in statuses:
            sys.exit(done.stdout + done.stderr)
        return done

    def add_work(self, file, share, seed):
        """Writes the extra work for `file`. Returns each model's layer, chosen at random with `seed`."""
        path = self.folder / f"{file}.plant"
        path.unlink(missing_ok=True)
        if not share:
            return dict.fromkeys(MODELS)
        layers = {model: random.Random(f"{seed} {model}").choice(self.sizes[model]["layers"]) for model in MODELS}
        path.write_text(json.dumps({name: (layers[name], self.sizes[name]["rows"][str(share)]) for name in MODELS}))
        return layers

    def keep(self, name, record):
        """Writes the record atomically."""
        partial = self.folder / "partial"
        partial.write_text(json.dumps(record))
        partial.rename(self.folder / name)
        print(f"Recorded {name}", flush=True)

    def night(self, number):
        name = f"night-{number:03}.trial"
        if (self.folder / name).exists():
            return
        layers, results = self.add_work("nightly", NIGHTS[number], name), []
        for test in ("eval", "train"):
            models = [f"nightly.py:{model}" for model in MODELS if MODELS[model] == test]
            self.python("-m", "benchsuite", "run", *models, "-t", test, "--json", "output")
            results += json.loads((self.folder / "output").read_text())
        self.keep(name, {"share": NIGHTS[number], "layers": layers, "results": results})

    def ab(self, number):
        name = f"ab-{number:03}.trial"
        if (self.folder / name).exists():
            return
        share, model = AB_TRIALS[number], list(MODELS)[number % len(MODELS)]
        layer = self.add_work("slowed", share, name)[model]
        sides = [f"plain.py:{model}", f"--b=--model slowed.py:{model}", "-t", MODELS[model]]
        if number % 2:  # A different environment gives side A a separate fork server.
            sides.append("--a=--env UNUSED=1")
        if not share:
            sides.append(f"--budget={IDENTICAL_BUDGET_S}")
        started = time.monotonic()
        self.python("-m", "benchsuite", "ab", *sides, "--json", "output")
        seconds = time.monotonic() - started
        [comparison] = json.loads((self.folder / "output").read_text())
        self.keep(name, {"share": share, "model": model, "layer": layer, "seconds": seconds, "comparison": comparison})
