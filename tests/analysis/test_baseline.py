"""Which run is the baseline, and what stays open, over simulated nights."""

import json
from dataclasses import replace

import pytest
from reported import save_sweep, with_spec
from simulated import NOISY, QUIET, Network, Noise, failed, save

from benchsuite.analysis.baselines import Baselines
from benchsuite.analysis.index import Index
from benchsuite.analysis.verdict import compare, verdicts
from benchsuite.results.result import BaselineCheck, Probes, Source


class Nights:
    """Each call stores one more night, and returns its comparison."""

    def __init__(self, folder, noise=QUIET, seed=0):
        self.folder, self.noise, self.network, self.results = folder, noise, Network(seed=seed), []

    def made(self, factor=1.0, *, branch="main", spec=None, change=None, tags=None, **machine):
        night = len(self.results)
        result = self.network.result(self.noise, {"*": factor} | (change or {}), night, **machine)
        result = with_spec(result, **{"processes": 3, "steps": None} | (spec or {}))
        return replace(result, source=Source(commit=f"{night:02}" * 20, dirty=False, branch=branch), tags=tags or {})

    def paired(self, result, factor, baseline=0, sd=0.01):
        old = self.results[baseline]
        pairs = [self.network.pair({"*": factor}, sd) for _ in range(6)]
        check = BaselineCheck(id=old.id, verdict="same", threshold=0.02, benchmarks=1, pairs=pairs)
        [found] = compare([(old, replace(result, baseline=check))], 0.02)
        return replace(result, baseline=replace(check, verdict=found.verdict))

    def add(self, result):
        self.results.append(result)
        save(self.folder / f"{len(self.results):03}", result)
        return verdicts([result], "latest", self.folder, 0.02, pytest.fail, planned=True)[0].comparison

    def __call__(self, *arguments, **keywords):
        return self.add(self.made(*arguments, **keywords))


@pytest.fixture
def night(tmp_path):
    return Nights(tmp_path / "results")


def test_the_baseline_is_an_earlier_ok_run_on_the_same_kind_of_hardware(night):
    assert night(cpu="Other").verdict == night(hostname="another node").verdict == "added"
    night.add(failed(night.made()))
    found = night()
    night(0.5)
    assert found.old_id == night.results[1].id
    assert verdicts([night.results[3]], "latest", night.folder, 0.02, pytest.fail, planned=True)[0].comparison == found
    assert night.add(replace(failed(night.made()), machine=None)).old_id == night.results[4].id


def test_a_quick_run_by_day_is_no_baseline_and_does_not_close_a_regression(night, cli):
    quick = {"processes": 1, "steps": 1}
    night(0.5, spec=quick)
    assert night().verdict == "added"
    night(1.3, spec=quick)
    assert night(1.3).verdict == "slower"
    night(1.3, spec=quick)
    assert cli("report", "results", "--format", "md").startswith("# 1 slower")


def test_nights_with_the_released_defaults_go_on_with_todays(night):
    released, chosen = {"processes": 3, "budget_s": 2.5}, {"processes": None, "budget_s": None}
    found = [night(spec=spec) for spec in (released, released, chosen, chosen)]
    assert {one.old_id for one in found[1:]} == {night.results[0].id}


def test_a_regression_stays_open_with_its_first_night_until_it_is_fixed(night, cli):
    found = [night(factor) for factor in (1, 1, 1, 1.3, 1.3, 1.3)]
    assert [one.verdict == "slower" for one in found] == [False] * 3 + [True] * 3
    assert (found[5].since.date[:10], found[5].since.commit, found[5].since.runs) == ("2026-01-04", "03" * 20, 3)
    page = cli("report", "results", "--format", "md")
    assert page.startswith("# 1 slower") and "Since 2026-01-04, commit `030303030303`: it has lasted for 3 runs" in page
    assert f"--good {'00' * 6} --bad {'05' * 6}`" in page
    assert (night().since, night(1.3).since.runs) == (None, 1)


def test_a_regression_that_comes_back_after_pairs_showed_its_fix_is_new(tmp_path):
    night = Nights(tmp_path, NOISY)
    night()
    found = [night.add(night.paired(night.made(factor), factor, sd=0.003)) for factor in (1.05, 1.05, 1.05, 1, 1.05)]
    assert [one.since and one.since.runs for one in found] == [1, 2, 3, None, 1]


def test_one_slow_layer_and_a_failure_stay_open_too(tmp_path):
    night = Nights(tmp_path, NOISY)
    slow = night.network.adding("block2.1", 0.1)
    found = [night(change=slow if number >= 3 else None) for number in range(8)][-1]
    assert (found.verdict, found.layers[0].path, found.since.runs) == ("slower", "block2.1", 5)
    found = [night.add(failed(night.made())) for _ in range(3)][-1]
    assert (found.verdict, found.since.date[:10], found.since.runs) == ("broken", "2026-01-09", 3)


def test_a_noisy_night_does_not_close_a_regression(night):
    night(), night(1.3)
    result = night.made(1.3)
    found = night.add(replace(result, timing=replace(result.timing, samples_ms=[[20], [39], [70]])))
    assert (found.verdict, found.since.runs) == ("slower", 2)


def test_accept_makes_the_slow_night_the_baseline(night, cli):
    night(), night(1.3)
    assert "Did you mean net?" in cli("accept", "nett", expect=2)
    assert "Accepted" not in cli("accept", "--dry-run")
    assert "Accepted 1 run(s)" in cli("accept", "net")
    assert "nothing to accept" in cli("accept")
    assert cli("report", "results", "--format", "md").startswith("# No regression is open; 1 accepted slowdown")
    file = night.folder / "accepted.txt"
    file.write_bytes(b"\xef\xbb\xbf# Why: more heads\r\n\r\n" + file.read_bytes().strip())
    assert (night(1.3).alarming, night(1.6).old_id) == (False, night.results[1].id)
    cli("accept")
    assert not night(1.6).alarming
    night.add(failed(night.made()))
    assert "cannot be a baseline" in cli("accept")
    file.write_text(file.read_text(), encoding="utf-16")
    assert "not text in UTF-8" in cli("accept", expect=2)


def test_accept_judges_a_night_by_its_own_threshold(night, cli):
    night()
    result = night.paired(night.made(1.06), 1.06, sd=0.001)
    night.add(replace(result, baseline=replace(result.baseline, threshold=0.1, verdict="same")))
    assert "nothing to accept" in cli("accept")


def test_a_bisect_command_says_that_it_leaves_out_uncommitted_changes(night):
    night()
    assert "uncommitted" not in str(night(1.5).notes)
    result = night.made(1.5)
    found = night.add(replace(result, source=replace(result.source, dirty=True)))
    assert found.bisect and "uncommitted" in found.notes[-1]


def test_a_speedup_becomes_the_baseline(night):
    assert [night(factor).verdict for factor in (1, 0.7, 1)] == ["added", "faster", "slower"]


@pytest.mark.parametrize("seed", range(5))
def test_a_creep_of_one_percent_adds_up(tmp_path, seed):
    unpaired, paired = Nights(tmp_path / "a", seed=seed), Nights(tmp_path / "b", NOISY, seed)
    assert [unpaired(1.01**number).verdict for number in range(20)][-4:] == ["slower"] * 4
    paired()
    found = [paired.add(paired.paired(paired.made(1.01**number), 1.01**number)) for number in range(1, 9)]
    assert ([one.verdict for one in found[-4:]], found[-1].ratio) == (["slower"] * 4, pytest.approx(1.083, abs=0.015))


def test_a_branch_starts_from_main_and_never_becomes_main_s_baseline(night):
    night()
    assert [night(factor, branch="try").verdict for factor in (1.3, 1.3, 0.5)] == ["slower", "slower", "faster"]
    night(0.5, tags={"why": "a test"})
    assert (night().alarming, night(branch="try").verdict) == (False, "slower")


def test_a_planned_run_has_the_baseline_of_each_kind_of_machine(night):
    night(cpu="A"), night(cpu="B"), night(1.5, cpu="A")
    latest = Baselines(Index.of(night.folder, pytest.fail), (), (), 0.02, 1)
    assert {run.id for run in latest.candidates(night.made())} == {result.id for result in night.results[:2]}


def test_a_baseline_that_cannot_be_paired_is_replaced_unless_the_run_is_slower(night):
    night()
    for factor, verdict in ((1.3, "slower"), (1, "inconclusive")):
        check = BaselineCheck(id=night.results[0].id, verdict=verdict, threshold=0.02, benchmarks=1, not_paired="Gone.")
        assert "not measured in pairs" in night.add(replace(night.made(factor), baseline=check)).notes[-1]
    assert night().old_id == night.results[2].id


def test_ten_nights_find_what_three_noisy_processes_cannot(tmp_path):
    found = []
    for seed in range(10):
        night = Nights(tmp_path / str(seed), Noise(0.02, 0.02, 0.02, 0.05), seed)

        def noisy(factor, night=night):
            result = night.made(factor)
            ms = result.timing.median_ms
            return night.add(replace(result, timing=replace(result.timing, samples_ms=[[0.8 * ms], [ms], [1.2 * ms]])))

        assert sum(noisy(1).alarming for _ in range(10)) <= 1
        found.append(noisy(1.3))
    assert {(one.verdict, one.method) for one in found} == {("slower", "history")}


def probed(night, machine, model=1.0, probe=1.0):
    result, jitter = night.made(machine * model), night.network.random.lognormal(0, 0.01, (2, 3))
    probe_ms = {"copy": (machine * probe * jitter[0]).tolist(), "python": [1.0, 1.0, 1.0]}
    return night.add(
        replace(result, probes=Probes(step_ms=(30 * machine * model * jitter[1]).tolist(), probe_ms=probe_ms))
    )


def test_probes_take_out_the_machine_s_noise_but_never_hide_its_change(tmp_path):
    def after_ten_nights(name, *arguments):
        night = Nights(tmp_path / name, NOISY)
        for machine in (1, 1.2, 0.85, 1.1, 0.9, 1.15, 0.8, 1, 1.2, 0.9):
            probed(night, machine)
        return probed(night, *arguments)

    found = after_ten_nights("model", 1, 1.25)
    assert (found.verdict, found.method, found.ratio) == ("slower", "probes", pytest.approx(1.25, abs=0.04))
    assert "corrected for the machine's speed" in " ".join(found.notes)
    found = after_ten_nights("machine", 3)
    assert (found.verdict, "as the probes show: copy +" in " ".join(found.notes)) == ("slower", True)
    assert not after_ten_nights("probe", 0.85, 1, 0.5).alarming


@pytest.mark.parametrize(
    ("machine", "model", "probe", "verdict"),
    [(1, 1.2, 1, "slower"), (1.2, 1, 1, "inconclusive"), (1.02, 1.2, 1.5, "inconclusive")],
)
def test_with_unchanged_code_a_night_is_slower_at_once_if_its_probes_are_as_usual(
    night, machine, model, probe, verdict
):
    for usual in (1, 1.02, 0.98, 1.01, 0.99, 1):
        probed(night, usual)
    probes = Probes(step_ms=[30 * machine * model] * 3, probe_ms={"copy": [machine * probe] * 3, "python": [1] * 3})
    check = BaselineCheck(id=night.results[0].id, verdict="inconclusive", threshold=0.02, benchmarks=1)
    assert night.add(replace(night.made(machine * model), probes=probes, baseline=check)).verdict == verdict


@pytest.mark.parametrize(
    ("step", "exchange", "torch", "verdict"),
    [
        (1.25, 4, "2.14.1", "inconclusive"),
        (0.8, 0.25, "2.14.1", "inconclusive"),
        (1.25, 1, "2.14.1", "slower"),
        (1.25, 0.25, "2.14.1", "slower"),
        (1.25, 1.1, "2.14.1", "slower"),
        (1.5, 4, "2.14.1", "slower"),
        (1.25, 4, "2.15.0", "slower"),
    ],
)
def test_two_runs_allow_for_the_change_of_a_probe_unless_torch_may_be_its_cause(night, step, exchange, torch, verdict):
    def made(step, probe_ms, **machine):
        probes = Probes(step_ms=[30 * step] * 3, probe_ms={name: [ms] * 3 for name, ms in probe_ms.items()})
        return replace(night.made(step, **machine), probes=probes)

    old = made(1, {"exchange": 1, "python": 1})
    new = made(step, {"exchange": exchange, "python": 1, "not in the old run": 9}, torch=torch)
    [found] = compare([(old, new)], 0.02)
    assert (found.verdict, found.ratio) == (verdict, pytest.approx(step, rel=0.02))
    assert (found.ci95[0] < 1 < found.ci95[1]) == (verdict == "inconclusive")


def test_pairs_cannot_see_a_slower_machine_so_the_run_s_own_time_counts_too(night):
    night()
    found = [night.add(night.paired(night.made(1.5), 1, sd=0.001)) for _ in range(2)]
    assert [one.verdict for one in found] == ["same", "slower"]
    assert all("baseline's code is as slow now" in " ".join(one.notes) for one in found)
    night.add(night.paired(night.made(), 1, sd=0.001))
    assert night.add(night.paired(night.made(1.5, os="A new kernel"), 1, sd=0.001)).verdict == "slower"


def test_compare_and_history_use_the_stored_pairs(tmp_path, cli):
    night = Nights(tmp_path / "results", NOISY)
    night()
    found = [night.add(night.paired(night.made(factor), factor, sd=0.003)) for factor in (1, 1.05, 1.05, 1.12, 1, 1)]
    assert [one.verdict for one in found] == ["same", "slower", "slower", "slower", "same", "same"]
    assert "Spread over all layers" in found[1].notes[0]
    cli("history", "--json", "out")
    changes = [
        (one["date"][8:10], one["verdict"], round(one["ratio"], 2))
        for one in json.loads((tmp_path / "out").read_text())
    ]
    assert changes == [("03", "slower", 1.05), ("05", "slower", 1.07), ("06", "faster", 0.89)]
    for old, new, text in ((1, 3, "1 slower"), (2, 3, "1 slower"), (3, 4, "1 same"), (3, 1, "1 faster")):
        assert text in cli("compare", f"results/00{old}", f"results/00{new}", expect=3 * ("slower" in text))


def test_a_node_that_is_always_slow_is_named_and_is_no_regression(night):
    found = [night(1.3 if number % 4 == 3 else 1, hostname=f"n{number % 4}") for number in range(12)]
    assert found[3].verdict == "slower" and "n3" in [fact.new for fact in found[3].differences]
    assert not found[11].alarming and "The node n3 is 30% slower" in found[11].notes[-1]


def test_fail_on_missing_compares_with_the_previous_sweep(cli, tmp_path):
    a, b = Network("a"), Network("b")
    save_sweep(tmp_path / "results", "1-a", [a.result(), b.result()])
    save_sweep(tmp_path / "results", "2-a", [a.result(night=1)], baseline="latest", fail_on=("missing",))
    assert "1 missing" in cli("status", "2-a", expect=3)


def test_the_headline_says_what_was_not_checked(cli, tmp_path):
    def headline(name, results):
        return cli("report", save_sweep(tmp_path / "results", name, results), "--format", "md").partition("\n")[0]

    networks = [Network(name) for name in "abcd"]
    assert headline("1-a", [networks[0].result()]) == "# No run failed, but nothing was compared"
    assert (
        headline("2-a", [one.result(night=1) for one in networks]) == "# No regression was found, but 3 had no baseline"
    )
    assert headline("3-a", [one.result().spec for one in networks]) == "# 4 with no result"
    assert headline("4-a", [failed(Network("e").result(), "unsupported")]) == "# Nothing was measured"


def test_the_first_ok_run_after_a_failure_says_that_it_is_fixed(night):
    comparisons = [night(), night.add(failed(night.made())), night(), night()]
    assert [any("fixed" in note for note in each.notes) for each in comparisons] == [False, False, True, False]
