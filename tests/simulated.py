"""Results from a simulated machine whose noise and true changes are known."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from benchsuite.results import store
from benchsuite.results.modes import Distributed, Rank
from benchsuite.results.result import LayerSamples, Pair
from benchsuite.runner.launch.straggler import with_split
from benchsuite.runner.messages import RankSteps

RELEASED = Path(__file__).parent / "results" / "released" / "0.1.0" / "0000-word_lstm-train-cpu.json"
[TEMPLATE] = store.read(RELEASED)
KINDS = ("Conv2d", "BatchNorm2d", "ReLU", "depthwise Conv2d", "BatchNorm2d", "ReLU")
COSTS = {"Conv2d": 10, "depthwise Conv2d": 3, "BatchNorm2d": 1.5, "ReLU": 0.5}
FIRST_NIGHT = datetime(2026, 1, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Noise:
    """Standard deviations of logarithms: all layers together between runs and between processes, and each alone."""

    run: float
    process: float
    layer_in_run: float
    layer_in_process: float


QUIET = Noise(run=0.003, process=0.004, layer_in_run=0.005, layer_in_process=0.01)
NOISY = Noise(run=0.06, process=0.10, layer_in_run=0.02, layer_in_process=0.05)


class Network:
    """Its step takes 30 ms. A change maps paths or kinds to factors, and "*" means every layer."""

    def __init__(self, name="net", layers=60, seed=0):
        self.name, self.random = name, np.random.default_rng(seed)
        self.paths = [f"block{number // 6}.{number % 6}" for number in range(layers)]
        self.kinds = [KINDS[number % 6] for number in range(layers)]
        ms = np.array([COSTS[kind] for kind in self.kinds]) * self.random.lognormal(0, 0.4, layers)
        self.ms = 30 * ms / ms.sum()

    @classmethod
    def of(cls, *layer_ms):
        network = cls(layers=len(layer_ms))
        network.ms = np.array(layer_ms, float)
        return network

    def adding(self, path, share):
        return {path: 1 + 30 * share / self.ms[self.paths.index(path)]}

    def _changed(self, change):
        factors = [change.get(path, 1) * change.get(kind, 1) for path, kind in zip(self.paths, self.kinds, strict=True)]
        return self.ms * factors * change.get("*", 1)

    def _samples(self, rows):
        return LayerSamples(paths=self.paths, kinds=self.kinds, self_ms=rows.round(6).tolist(), steps=20)

    def result(self, noise=QUIET, change=None, night=0, processes=3, torch="2.14.1", **machine):
        draw, count = self.random.lognormal, len(self.ms)
        level = self._changed(change or {}) * draw(0, noise.run) * draw(0, noise.layer_in_run, count)
        rows = level * draw(0, noise.layer_in_process, (processes, count))
        # The clean steps and the layers are timed at different moments.
        medians = (rows.sum(axis=1) * draw(0, noise.process, processes)).tolist()
        rows *= draw(0, noise.process, (processes, 1))
        return replace(
            TEMPLATE,
            id=self.random.bytes(8).hex() + self.name,
            started_at=(FIRST_NIGHT + timedelta(days=night)).isoformat().replace("+00:00", "Z"),
            spec=replace(TEMPLATE.spec, model=self.name),
            timing=replace(TEMPLATE.timing, median_ms=float(np.median(medians)), samples_ms=[[ms] for ms in medians]),
            machine=replace(TEMPLATE.machine, packages={"torch": torch}, **machine),
            warnings=[],
            profile=None,
            layer_samples=self._samples(rows),
        )

    def pair(self, change=None, sd=0.03):
        """The machine's speed varies widely from round to round, equally for both sides."""
        draw, changed = self.random.lognormal, self._changed(change or {})
        speed = draw(0, 0.2, 10)
        b_ms = changed.sum() * speed * draw(0, sd)
        rows = np.array([self.ms, changed]) * draw(0, 0.2) * draw(0, 0.05, (2, len(self.ms)))
        return Pair(a_ms=(30 * speed).tolist(), b_ms=b_ms.tolist(), layers=self._samples(rows))


def failed(result, status="failed", error="it raised"):
    return replace(result, status=status, error=error, timing=None, memory=None, profile=None, layer_samples=None)


def save(folder, *results):
    folder.mkdir(parents=True, exist_ok=True)
    for result in results:
        store.write(folder / f"{result.id.encode().hex()[:60]}.json", result)
    return folder


def rank_steps(ranks, delays=None, layers=20, steps=12, seed=0):
    """Three processes of a job that computes for 100 ms and communicates for 5. A delay is (layer or "*", ms)."""
    random, names, processes = np.random.default_rng(seed), [f"layer{at}" for at in range(layers)], []
    for _ in range(3):
        ms = (
            100 / layers * random.lognormal(0, 0.005, (ranks, 1, 1)) * random.lognormal(0, 0.03, (ranks, steps, layers))
        )
        for rank, (name, added) in (delays or {}).items():
            ms[rank] += [added / layers if name == "*" else added * (name == each) for each in names]
        step_ms = (computing := ms.sum(axis=2)).max(axis=0) + 5
        parts = (dict(zip(names, each.tolist(), strict=True)) for each in np.median(ms, axis=1))
        own = zip(computing, parts, strict=True)
        processes.append([RankSteps(step_ms.tolist(), (step_ms - total).tolist(), each) for total, each in own])
    return processes


def unsplit(ranks):
    return Distributed(
        parallel="ddp", backend="nccl", ranks=[Rank(rank=at, hostname=f"node{at // 8}") for at in range(ranks)]
    )


def ranks_of(ranks, delays=None, seed=0):
    return with_split(unsplit(ranks), rank_steps(ranks, delays, seed=seed))
