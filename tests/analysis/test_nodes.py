from dataclasses import replace

import numpy as np
from simulated import TEMPLATE, failed

from benchsuite.analysis.ranking import rankings
from benchsuite.report.text import nodes
from benchsuite.results.modes import GpuUse


def on(node, factor=1.0, random=None, sd=0.01, gpu=None, **spec):
    ms = (100 * factor * (random or np.random.default_rng(len(node))).lognormal(0, sd, 3)).tolist()
    timing = replace(TEMPLATE.timing, median_ms=float(np.median(ms)), samples_ms=[[each] for each in ms])
    return replace(TEMPLATE, spec=replace(TEMPLATE.spec, node=node, **spec), timing=timing, gpu=gpu)


def test_a_slow_node_is_found_and_a_healthy_cluster_rarely_has_one():
    for count in (2, 8, 100):
        found = alarms = 0
        for seed in range(40):
            random = np.random.default_rng(seed)
            peers = [on(f"n{at}", random=random, sd=0.03) for at in range(1, count)]
            alarms += bool(rankings([on("n0", random=random, sd=0.03), *peers])[0].slow_nodes)
            found += "n0" in rankings([on("n0", 1.2, random, sd=0.03), *peers])[0].slow_nodes
        assert found >= 38 and alarms <= 4, (count, found, alarms)


def test_it_says_what_differs_on_the_slow_gpu():
    usual, hot = GpuUse(sm_clock_mhz=1980, throttled_by=[]), GpuUse(sm_clock_mhz=1400, throttled_by=["its temperature"])
    results = [on(f"n{at // 2}", gpu=usual, device=f"cuda:{at % 2}") for at in range(5)]
    [ranking] = rankings([*results, on("n2", 1.3, gpu=hot, device="cuda:1")])
    [note] = nodes.notes(ranking)
    assert note.startswith("n2 cuda:1 is slow") and "SM clock 1,400 MHz (peers: 1,980)" in note
    assert "throttled by its temperature (peers: nothing)" in note


def test_a_slow_link_is_told_from_a_slow_device():
    names = "abcdefgh"
    alone = [on(name, 1.3 if name == "b" else 1) for name in names]
    pairs = [f"{name},{names[(at + 1) % 8]}" for at, name in enumerate(names)]
    links = [on(pair, 2 if "e" in pair else 1, model="collectives", ranks=2, nodes=2) for pair in pairs]
    results = [*alone, *links, failed(on("z"))]
    assert list(nodes.conclusions(rankings(results), results)) == [
        "b computes slowly even without communication, so check its device.",
        "e is slow in the collectives, but not when it computes alone, so check its link.",
        "Not reached, or without a time for some run: z.",
    ]


def test_nodes_of_another_kind_are_no_peers():
    other = on("old", 2)
    other = replace(other, machine=replace(other.machine, cpu="an older CPU"))
    assert [each.slow_nodes for each in rankings([on("a"), on("bb"), other])] == [[], []]
