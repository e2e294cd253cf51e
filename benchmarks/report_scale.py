"""The page of a 140-run sweep: the time to write it, its size, and the time to open it.

With no argument, it makes ten real runs and stores 14 copies of each for two nights. Or give it a sweep's folder.
"""

import os
import random
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from helpers.pairs import ROOT, conclude, seconds, verdict

sys.path.insert(0, str(ROOT / "tests"))
from readers import browser_page
from reported import save_sweep, with_spec

from benchsuite.results import store

# On average they have about as many layers as the zoo's models.
MODELS = ("resnet50", "densenet121", "mobilenet_v2", "timm_vision_transformer", "hf_MiniLM")
COPIES, TRIES = 14, 3
READY = "body[aria-busy=false]"


def benchsuite(folder, *arguments):
    env = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(folder / "cache")}
    subprocess.run(
        [sys.executable, "-m", "benchsuite", *arguments], cwd=folder, env=env, check=True, capture_output=True
    )


def slowed(result):
    """So that the page has changes to draw."""
    samples = result.layer_samples
    rows = [[ms + 0.2 * sum(row) * (at == 5) for at, ms in enumerate(row)] for row in samples.self_ms]
    return replace(result, layer_samples=replace(samples, self_ms=rows))


def second_night(folder):
    benchsuite(folder, "run", *MODELS, "-t", "eval,train", "--results-dir", "real", "--json", "real.json")
    real, draw = store.read(folder / "real.json"), random.Random(0)
    for night in (1, 2):
        runs = [
            replace(with_spec(run, model=f"{run.spec.model}_{copy}"), id=store.new_id(), started_at=f"2026-01-0{night}")
            for run in real
            for copy in range(COPIES)
        ]
        runs = [slowed(run) if night == 2 and draw.random() < 0.1 else run for run in runs]
        sweep = save_sweep(folder / "results", f"{night}-a", runs)
    return sweep


def opening(browser, file):
    """The seconds to load the page, to draw the charts of the first run, and to draw those of a second run."""
    page = browser.new_page()
    times = [seconds(lambda: (page.goto(file.as_uri()), page.wait_for_selector(READY)))]
    for link in page.locator("tbody a").all()[:2]:
        times.append(seconds(lambda link=link: (link.click(), page.wait_for_selector(f"{READY} #view .plot svg"))))
        page.go_back()
    page.close()
    return times


def main():
    with tempfile.TemporaryDirectory() as name, browser_page() as blank:
        folder = Path(name)
        sweep = Path(sys.argv[1]).resolve() if sys.argv[1:] else second_night(folder)
        written = [seconds(lambda: benchsuite(folder, "report", sweep)) for _ in range(TRIES)]
        size = (folder / "report.html").stat().st_size
        opened = [opening(blank.context.browser, folder / "report.html") for _ in range(TRIES)]
    page_s, first_s, later_s = map(max, zip(*opened, strict=True))
    print(f"Written in {', '.join(f'{each:.1f}' for each in written)} s ({verdict('writing', max(written) <= 10)})")
    print(f"{size / 1e6:.1f} MB ({verdict('size', size < 15e6)})")
    print(f"Slowest of {TRIES}: open in {page_s:.2f} s ({verdict('opening', page_s <= 2)})", end="; ")
    print(f"a first run's charts in {first_s:.1f} s, and another's in {later_s:.1f} s")
    conclude()


if __name__ == "__main__":
    main()
