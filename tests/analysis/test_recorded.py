"""Error rates on real samples, which `benchmarks/regressions.py --export` recorded on a noisy two-core machine."""

import gzip
import json
import random
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean

import msgspec
import pytest
from simulated import TEMPLATE

from benchsuite.analysis.paired import conclude
from benchsuite.analysis.verdict import compare
from benchsuite.results.comparison import Pair
from benchsuite.results.result import Result

CHANGES = ("slower", "faster")


def recorded(name):
    return json.loads(gzip.decompress((Path(__file__).parent / "recorded" / f"{name}.json.gz").read_bytes()))


@pytest.fixture(scope="module", params=["night", "two-speeds"])
def nights(request):
    """In `two-speeds`, the machine's two cores shared a cache in only some of the processes."""
    return [night | {"results": msgspec.convert(night["results"], list[Result])} for night in recorded(request.param)]


@pytest.fixture(scope="module")
def unchanged(nights):
    return list(zip(*(night["results"] for night in nights if not night["share"]), strict=True))


def test_unchanged_runs(unchanged):
    found = [compare([pair], 0.02)[0] for runs in unchanged for pair in combinations(runs, 2)]
    assert len(found) > 300
    assert fmean(one.verdict in CHANGES for one in found) <= 0.05
    assert fmean(one.ci95[0] <= 1 <= one.ci95[1] for one in found) >= 0.94
    assert not any(one.memory_growth for one in found)


def test_unchanged_sweeps(unchanged):
    draw = random.Random(0)
    sweeps = ([draw.sample(draw.choice(unchanged), 2) for _ in range(140)] for _ in range(20))
    assert sum(any(one.verdict in CHANGES for one in compare(sweep, 0.02)) for sweep in sweeps) <= 1


def test_planted_work_in_stored_runs(nights):
    found = [
        (compare([pair], 0.02)[0], layer)
        for before, night in pairwise(nights)
        if night["share"] == 0.05
        for *pair, layer in zip(before["results"], night["results"], night["layers"].values(), strict=True)
    ]
    finds = [[change.path for change in one.layers[:1]] == [layer] for one, layer in found if one.verdict == "slower"]
    assert len(finds) >= 0.8 * len(found)
    assert fmean(finds) >= 0.9


def test_live_pairs():
    found = {0: [], 0.02: [], 0.05: [], 0.1: []}
    for trial in recorded("ab"):
        pairs = msgspec.convert(trial["comparison"]["pairs"], list[Pair])
        one = conclude(TEMPLATE, TEMPLATE, pairs, 0.02, sequential=True)
        found[trial["share"]].append((one, trial["layer"]))
    assert len(found[0]) == 40
    assert fmean(one.ci95[0] <= 1 <= one.ci95[1] for one, _ in found[0]) >= 0.95
    assert fmean(one.verdict == "slower" and one.layers[0].path == layer for one, layer in found[0.05]) >= 0.9
