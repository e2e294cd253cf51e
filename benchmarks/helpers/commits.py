"""Records nights, bisections and a comparison of two versions of torch, on the models in a git repository."""

import json
import random
import shutil
import subprocess
import time

from helpers.trials import MODELS, Recorder

EARLIER_NIGHTS, ROUNDS, BISECTIONS, COMMITS = 10, 7, 10, 16
# Each night runs every model, so a round gives three trials of each kind.
KINDS = {"spread 10%": 0.1, "spread 5%": 0.05, "unchanged": 0, "unpaired 30%": 0.3, "one layer 5%": 0.05}
OTHER_TORCH = "torch==2.11.0"


class CommitRecorder(Recorder):
    def __init__(self, folder):
        super().__init__(folder)
        self.repository = folder / "repository"
        shares = folder / "shares.json"
        if not shares.exists():
            script = f"import json, plain; print(json.dumps({{n: plain.forward_share(n) for n in {[*MODELS]}}}))"
            shares.write_text(self.python("-c", script).stdout)
        self.shares = json.loads(shares.read_text())
        if not self.repository.exists():
            self.repository.mkdir()
            shutil.copy(folder / "plain.py", self.repository / "net.py")
            (self.repository / ".gitignore").write_text("*.uncommitted\n__pycache__\n")
            self.git("init", "--quiet", "--initial-branch=main")
            self.commit(0)
            self.git("tag", "first")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=benchsuite", "-c", "user.email=benchsuite@example.invalid", *arguments]
        return subprocess.run(command, cwd=self.repository, capture_output=True, text=True, check=True).stdout.strip()

    def spread(self, suffix, share):
        factors = {model: share / self.shares[model] for model in MODELS}
        (self.repository / f"net.{suffix}").write_text(json.dumps(factors))

    def commit(self, share):
        self.spread("spread", share)
        (self.repository / "notes.txt").write_text(f"{time.time()}\n")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", "A change")
        return self.git("rev-parse", "HEAD")

    def reset(self):
        self.git("reset", "--quiet", "--hard", "first")
        self.git("clean", "--quiet", "--force", "-x")

    def timed(self, *arguments):
        """Returns the command's seconds, and the content of its --json file."""
        started, output = time.monotonic(), self.folder / "output"
        self.python("-m", "benchsuite", *arguments, "--json", output, statuses=(0, 1, 3))
        content = json.loads(output.read_text())
        output.unlink()
        return time.monotonic() - started, content

    def run(self, results, *flags):
        """Runs every model. Returns the results, and the verdicts that the commands printed and stored."""
        stored, verdicts = [], []
        for test in ("eval", "train"):
            models = [f"repository/net.py:{model}" for model in MODELS if MODELS[model] == test]
            stored += self.timed("run", *models, "-t", test, "--results-dir", results, *flags)[1]
            if flags:
                verdicts += _verdicts(max(results.iterdir()))
        return [result | {"profile": None} for result in stored], verdicts

    def earlier_night(self, number):
        name = f"earlier-{number:03}.trial"
        if not (self.folder / name).exists():
            self.reset()
            shutil.rmtree(self.folder / f"earlier-{number}", ignore_errors=True)
            self.keep(name, {"results": self.run(self.folder / f"earlier-{number}")[0]})

    def trial_night(self, kind, number):
        """In a results folder of its own, so that no trial learns from another."""
        name = f"commit-{number:03}-{list(KINDS).index(kind)}.trial"
        if (self.folder / name).exists():
            return
        self.reset()
        results, layers = self.folder / "tonight", dict.fromkeys(MODELS)
        shutil.rmtree(results, ignore_errors=True)
        for earlier in range(EARLIER_NIGHTS) if kind.startswith("unpaired") else [number % EARLIER_NIGHTS]:
            shutil.copytree(self.folder / f"earlier-{earlier}", results, dirs_exist_ok=True)
        if kind.startswith("unpaired"):
            self.spread("uncommitted", KINDS[kind])
        elif kind.startswith("one layer"):
            layers = self.add_work("repository/net", KINDS[kind], name)
            self.commit(0)
        else:
            self.commit(KINDS[kind])
        stored, verdicts = self.run(results, "--baseline", "latest")
        self.keep(name, {"kind": kind, "layers": list(layers.values()), "results": stored, "comparisons": verdicts})

    def bisection(self, number):
        name, model = f"bisect-{number:03}.trial", list(MODELS)[number % len(MODELS)]
        if (self.folder / name).exists():
            return
        self.reset()
        first_bad = random.Random(name).randrange(COMMITS)
        commits = [self.commit(0.1 * (at >= first_bad)) for at in range(COMMITS)]
        flags = ("-t", MODELS[model], "--good", "first", "--bad", "HEAD")
        seconds, found = self.timed("bisect", f"repository/net.py:{model}", *flags)
        self.keep(name, {"model": model, "first_bad": commits[first_bad], "seconds": seconds, "found": found})

    def other_torch(self):
        if not (self.folder / "torch-000.trial").exists():
            models = ("resnet18", "mobilenet_v3_large", "hf_DistilBert")
            seconds, found = self.timed("ab", *models, f"--a=--with {OTHER_TORCH}", "--budget", "60")
            self.keep("torch-000.trial", {"seconds": seconds, "comparisons": found})


def _verdicts(sweep):
    """What the sweep's end printed: the same function, on the same files."""
    import msgspec

    from benchsuite.sweep.baselines import sweep_verdicts
    from benchsuite.sweep.folder import SweepFolder

    folder = SweepFolder(sweep)
    found = sweep_verdicts(folder, [*folder.results().values()], folder.plan.threshold)
    return [msgspec.to_builtins(one) | {"layer_times": None} for one in found.comparisons]
