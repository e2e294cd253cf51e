"""The time and the peak memory of each command and Python function, on a small input and on a large one.

The small input has 14 runs on each of two nights, or a model with 30 layers. The large one has 1,400 runs, which is ten
times a usual night, or 3,000 layers. Target: nothing grows faster than its input. Give names to run only those.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from helpers.pairs import ROOT, conclude, verdict

sys.path.insert(0, str(ROOT / "tests"))
from reported import save_sweep, with_spec

from benchsuite import load_results, run

RUNS, LAYERS, GROWTH = 14, 30, 100
MODEL = """import torch
def make(batch_size):
    blocks = (torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU()) for _ in range({layers} // 3))
    return torch.nn.Sequential(*blocks), torch.ones(batch_size, 32)
"""
STEP = "import torch, net; model, x = net.make(1); step = lambda: model(x).sum().backward()"
TRACE = f"{STEP}\nwith torch.profiler.profile(with_stack=True) as it: step()\nit.export_chrome_trace('trace.json')"
# Those that change the stored results are last.
COMMANDS = {
    "run": "run net.py:make --results-dir own",
    "run --advise": "run net.py:make -t train --advise --results-dir own",
    "ab": "ab net.py:make --b=--seed=1 --processes 3",
    "tune": "tune net.py:make --budget 30s --results-dir own",
    "memory": "memory net.py:make -d cuda -t train",
    "import": "import trace.json --results-dir own",
    "show": "show latest",
    "status": "status latest",
    "compare": "compare results/0-a latest",
    "history": "history",
    "report .html": "report latest -o out.html",
    "report .csv": "report results -o out.csv",
    "report .prom": "report results -o out.prom",
    "resume": "resume latest",
    "cancel": "cancel latest",
    "accept": "accept",
    "prune": "prune --older-than 1d",
}
FUNCTIONS = {
    "profile": f"{STEP}; print(benchsuite.profile(model, step))",
    "load_results": "benchsuite.load_results('results').to_dataframe()",
}


def cost(folder, *arguments):
    """Seconds, and the peak in MB of its largest process."""
    started, env = perf_counter(), os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(folder / "cache")}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        assert os.WIFEXITED(status) and os.WEXITSTATUS(status) != 2 and b"Traceback" not in (text := output.read()), (
            text
        )
    return perf_counter() - started, usage.ru_maxrss / 1024


def make_inputs(folder, result, factor):
    folder.mkdir()
    (folder / "net.py").write_text(MODEL.format(layers=LAYERS * factor))
    cost(folder, "-c", TRACE)
    for night in range(2):
        day = f"2026-01-0{night + 1}T00:00:00Z"
        copies = (replace(result, id=f"{night}-{at}", started_at=day) for at in range(RUNS * factor))
        named = [with_spec(copy, model=f"model{at}") for at, copy in enumerate(copies)]
        save_sweep(folder / "results", f"{night}-a", named, created_at=day)
    return folder


def main():
    rows = {name: ["-c", f"import benchsuite\n{code}"] for name, code in FUNCTIONS.items()}
    rows |= {name: ["-m", "benchsuite", *shlex.split(words)] for name, words in COMMANDS.items()}
    with tempfile.TemporaryDirectory() as top:
        run("resnet18", results_dir=top)
        [result] = load_results(top)
        folders = [make_inputs(Path(top, str(factor)), result, factor) for factor in (1, GROWTH)]
        for name in sys.argv[1:] or rows:
            (small_s, small_mb), (large_s, large_mb) = (cost(folder, *rows[name]) for folder in folders)
            met = verdict(name, large_s < GROWTH * small_s and large_mb < GROWTH * small_mb)
            print(f"| `{name}` | {small_s:.1f} | {large_s:.1f} | {small_mb:,.0f} | {large_mb:,.0f} | {met}", flush=True)
    conclude()


if __name__ == "__main__":
    main()
