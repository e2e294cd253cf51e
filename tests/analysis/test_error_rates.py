"""Coverage, false alarms and power, on seeded simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import NOISY, QUIET, Network

from benchsuite.analysis.paired import conclude, is_clear
from benchsuite.analysis.verdict import compare

CHANGES = ("slower", "faster")


def verdict(old, new, threshold=0.02):
    return compare([(old, new)], threshold)[0]


def ab(network, change=None, most=25, threshold=0.02, sd=0.03):
    pairs = []
    while len(pairs) < most and not is_clear(pairs, threshold):
        pairs.append(network.pair(change, sd))
    return conclude(network.result(), network.result(), pairs, threshold, sequential=True)


@pytest.mark.parametrize("noise", [QUIET, NOISY], ids=["quiet", "noisy"])
@pytest.mark.parametrize("processes", [2, 3, 10])
def test_unchanged_runs_are_covered_and_seldom_raise_an_alarm(noise, processes):
    network = Network()
    found = [verdict(*(network.result(noise, processes=processes) for _ in "ab")) for _ in range(400)]
    assert np.mean([one.verdict in CHANGES for one in found]) <= 0.05
    assert np.mean([one.ci95[0] <= 1 <= one.ci95[1] for one in found]) >= 0.94


def test_intervals_are_no_wider_than_they_need_be():
    network = Network()
    found = [verdict(network.result(NOISY), network.result(NOISY)) for _ in range(400)]
    assert np.mean([one.ci95[0] <= 1 <= one.ci95[1] for one in found]) < 0.995
    assert np.mean([verdict(network.result(), network.result(), 0.03).verdict == "same" for _ in range(100)]) > 0.5


def test_a_large_unchanged_sweep_seldom_raises_any_alarm():
    networks = [Network(f"net{seed}", layers=24, seed=seed) for seed in range(140)]
    nights = [[network.result(NOISY) for network in networks] for _ in range(21)]
    sweeps = [list(zip(nights[night], nights[night + 1], strict=True)) for night in range(20)]
    assert sum(any(one.verdict in CHANGES for one in compare(sweep, 0.02)) for sweep in sweeps) <= 1
    # Without the correction for many tests, the same runs raise a false alarm.
    assert any(verdict(*pair).verdict in CHANGES for sweep in sweeps[:3] for pair in sweep)


def test_five_percent_in_one_layer_is_located_despite_far_more_noise():
    network, found = Network(), []
    for path in network.paths * 2:
        one = verdict(network.result(NOISY), network.result(NOISY, network.adding(path, 0.05)))
        if one.verdict == "slower":
            found.append(one)
            assert one.layers[0].path == path
    assert len(found) >= 0.9 * 120
    assert np.median([one.layers[0].delta_ms for one in found]) == pytest.approx(1.5, rel=0.1)
    assert np.median([one.layer_ratio for one in found]) == pytest.approx(1.05, abs=0.01)


def test_a_significant_but_small_change_is_not_a_regression():
    network = Network()
    old, new = network.result(), network.result(change=network.adding("block3.2", 0.04))
    assert [verdict(old, new, threshold).verdict for threshold in (0.02, 0.1)] == ["slower", "same"]


@pytest.mark.parametrize("factor", [0.7, 1.3])
def test_a_machine_that_changed_speed_is_not_blamed_on_layers(factor):
    network = Network()
    found = verdict(network.result(), network.result(change={"*": factor}))
    assert (found.verdict, found.layers, found.kinds) == ("slower" if factor > 1 else "faster", [], [])
    assert "All layers changed by about" in found.notes[0]


def test_a_slower_layer_is_found_on_a_slower_machine():
    network = Network()
    found = verdict(network.result(), network.result(change={"*": 1.3} | network.adding("block1.1", 0.05)))
    assert [(layer.path, round(layer.delta_ms, 1)) for layer in found.layers] == [("block1.1", 1.5)]
    assert "The other layers changed by about" in found.notes[0]


def test_when_most_of_the_time_got_slower_the_rest_did_not_get_faster():
    network, change = Network(), {"Conv2d": 1.25, "depthwise Conv2d": 1.25}
    found = verdict(network.result(), network.result(change=change))
    assert (found.verdict, [kind.kind for kind in found.kinds]) == ("slower", ["Conv2d", "depthwise Conv2d"])
    assert {layer.kind for layer in found.layers} <= change.keys()
    for _ in range(100):
        found = verdict(network.result(NOISY), network.result(NOISY, change))
        assert found.ratio < 1 or (found.verdict != "faster" and all(layer.delta_ms > 0 for layer in found.layers))


def test_many_small_changes_are_found_as_their_kind():
    network = Network(layers=600)
    found = verdict(network.result(NOISY), network.result(NOISY, {"BatchNorm2d": 1.6}))
    assert (found.verdict, found.layers) == ("slower", [])
    assert [(kind.kind, kind.layers) for kind in found.kinds] == [("BatchNorm2d", 200)]


@given(st.integers(0, 10**6), st.floats(0.5, 2), st.integers(1, 5))
def test_swapping_the_sides_inverts_the_ratio_and_never_repeats_a_change(seed, factor, processes):
    network = Network(layers=12, seed=seed)
    old, new = network.result(NOISY), network.result(NOISY, {"block0.0": factor}, processes=processes)
    there, back = verdict(old, new), verdict(new, old)
    assert there.ratio == pytest.approx(1 / back.ratio)
    assert there.ci95 == pytest.approx([1 / back.ci95[1], 1 / back.ci95[0]])
    assert there.verdict != back.verdict or there.verdict not in CHANGES


@pytest.mark.parametrize(("ratio", "most"), [(1, 3), (1, 25), (1.02, 25), (1.1, 25)])
def test_ab_keeps_its_coverage_however_it_stops(ratio, most):
    network = Network(layers=6)
    found = [ab(network, {"*": ratio}, most) for _ in range(200)]
    assert np.mean([one.ci95[0] <= ratio <= one.ci95[1] for one in found]) >= 0.95
    wrong = CHANGES if ratio == 1 else ("same", "faster")
    assert np.mean([one.verdict in wrong for one in found]) <= 0.05


def test_ab_stops_early_when_it_can_and_names_the_layer():
    network = Network()
    found = [ab(network, network.adding(path, 0.05), sd=0.02) for path in network.paths]
    assert [(one.verdict, one.layers[0].path) for one in found] == [("slower", path) for path in network.paths]
    assert np.median([len(one.pairs) for one in found]) <= 13
    assert ab(network, threshold=0.05, sd=0.02).verdict == "same"
    assert ab(network, most=5, sd=0.1).verdict == "inconclusive"


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize("layer_ms", [(20, 10), (15, 15, 0.2, 0.1), (0.1, 0.1, 0.03, 0.02, 0.02)])
def test_in_a_small_model_one_slower_layer_does_not_make_the_others_faster(layer_ms, processes):
    network = Network.of(*layer_ms)
    for _ in range(100):
        found = verdict(*(network.result(NOISY, {"block0.0": factor}, processes=processes) for factor in (1, 3)))
        assert found.verdict != "faster"
        assert [layer.path for layer in found.layers[:1]] in ([], ["block0.0"])


def test_two_large_layers_are_not_taken_for_the_machine():
    network = Network.of(14.8, 14.8, 0.2, 0.1, 0.1)
    found = verdict(network.result(), network.result(change={"block0.0": 1.3, "block0.1": 1.3}))
    assert sorted(layer.path for layer in found.layers) == ["block0.0", "block0.1"]
    assert "too few layers" in found.notes[0]


def test_renamed_layers_are_not_compared():
    network, renamed = Network(), Network()
    renamed.paths = [f"module.{path}" for path in network.paths]
    found = verdict(network.result(), renamed.result(change={"Conv2d": 1.2}))
    assert (found.verdict, found.layers, found.layer_ratio) == ("slower", [], None)
    assert "different names" in found.notes[0]
    renamed.paths[1:] = network.paths[1:]
    assert not any(verdict(network.result(NOISY), renamed.result(NOISY)).layer_ratio for _ in range(30))


@pytest.mark.parametrize("seed", range(5))
def test_one_slow_layer_is_not_called_spread_when_noise_lifts_all_layers_of_one_side(seed):
    network = Network(seed=seed)

    def notes(change, lift):
        pairs = [network.pair(change, 0.003) for _ in range(6)]
        for pair in pairs:
            pair.layers.self_ms[1][:] = [ms * lift for ms in pair.layers.self_ms[1]]
        return " ".join(conclude(network.result(), network.result(), pairs, 0.02, sequential=False).notes)

    assert "Spread" not in notes(network.adding("block2.1", 0.04), 1.03)
    assert "Spread" in notes({"*": 1.2}, 1)


def test_a_layer_that_explains_the_change_has_no_note_although_timing_the_layers_triples_the_step():
    network = Network()
    pairs = [network.pair(network.adding("block2.1", 1), 0.003) for _ in range(6)]
    for pair in pairs:
        pair.layers.self_ms[:] = [[ms + 1 for ms in row] for row in pair.layers.self_ms]
    found = conclude(network.result(), network.result(), pairs, 0.02, sequential=False)
    assert (found.layers[0].path, found.notes) == ("block2.1", [])


def test_three_noisy_pairs_name_a_slow_layer_without_a_verdict_and_seldom_name_an_unchanged_one():
    network = Network()

    def first_layers(change):
        found = [ab(network, change, most=3, sd=0.1) for _ in range(100)]
        return [each.layers[0].path if each.layers else None for each in found if each.verdict == "inconclusive"]

    slowed, unchanged = first_layers(network.adding("block2.1", 0.05)), first_layers(None)
    assert slowed.count("block2.1") >= 0.9 * len(slowed) > 70
    assert unchanged.count(None) >= 0.98 * len(unchanged) > 70
