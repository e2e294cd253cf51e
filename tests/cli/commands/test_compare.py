import json
from dataclasses import replace
from html import escape
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from simulated import RELEASED, TEMPLATE, Network, failed, save

from benchsuite.analysis.verdict import compare as compare_results
from benchsuite.report.export.markdown import comparison_markdown
from benchsuite.results import store
from benchsuite.results.result import Gpu
from benchsuite.results.units import printable


@pytest.fixture
def compare(cli, tmp_path):
    def run(old, new, *flags, expect=0):
        folders = save(tmp_path / "old", *old), save(tmp_path / "new", *new)
        text = cli("compare", *folders, "--json", "out", *flags, expect=expect)
        return text, {one["model"]: one for one in json.loads((tmp_path / "out").read_text())}

    return run


def respecified(result, **spec):
    return replace(result, spec=replace(result.spec, **spec))


def test_every_verdict_in_one_sweep(compare, tmp_path):
    names = ("resnet18", "resnet50", "hf_Bert", "breaks", "mends", "stays_broken", "goes", "comes")
    networks = {name: Network(name, seed=seed) for seed, name in enumerate(names)}
    changes = {"resnet18": networks["resnet18"].adding("block4.0", 0.44), "resnet50": {"Conv2d": 0.5}}
    old = {name: networks[name].result() for name in names if name != "comes"}
    new = {name: networks[name].result(change=changes.get(name), torch="2.15.0") for name in names if name != "goes"}
    new["breaks"] = failed(new["breaks"], "oom", "it needed more")
    old["mends"] = failed(old["mends"])
    old["stays_broken"], new["stays_broken"] = failed(old["stays_broken"]), failed(new["stays_broken"])
    text, found = compare(old.values(), new.values(), "--markdown", "out.md", "--threshold", "5%", expect=3)

    verdicts = ["slower", "faster", "same", "broken", "fixed", "incomparable", "missing", "added"]
    assert [found[name]["verdict"] for name in names] == verdicts
    assert found["resnet18"]["ratio"] == new["resnet18"].timing.median_ms / old["resnet18"].timing.median_ms
    assert [layer["path"] for layer in found["resnet18"]["layers"]] == ["block4.0"]
    assert (found["breaks"]["ratio"], found["breaks"]["ci95"], found["breaks"]["layers"]) == (None, None, [])
    assert text.index("breaks") < text.index("resnet18") < text.index("hf_Bert")
    assert text.count("torch: 2.14.1 → 2.15.0") == 1
    assert "New: oom: it needed more" in text
    vision = (found["resnet18"]["ratio"] * found["resnet50"]["ratio"]) ** 0.5
    assert f"vision B 2 of 2 (100%) 2 {1 / vision:.2f}×" in " ".join(text.split())
    page = (tmp_path / "out.md").read_text()
    assert f"| vision | B | 2 of 2 (100%) | 2 | {1 / vision:.2f}× |" in page
    assert page.index("`block4.0`") < page.index("<details>") < page.index("hf_Bert")


@pytest.mark.parametrize(
    ("other", "fact"),
    [
        (lambda result: respecified(result, batch_size=64), "batch size"),
        (lambda result: respecified(result, precision="bf16"), "precision"),
        (lambda result: respecified(result, model="another"), "model"),
        (lambda result: replace(result, workload_version=7), "workload version"),
        (lambda result: replace(result, weights="pretrained"), "weights"),
    ],
)
def test_other_work_is_incomparable_and_has_no_ratio(compare, other, fact):
    network = Network()
    text, found = compare([network.result()], [other(network.result(change={"*": 2}))])
    assert [(one["verdict"], one["ratio"]) for one in found.values()] == [("incomparable", None)]
    assert f"The work differs in {fact}." in text


def test_other_hardware_is_incomparable_but_has_a_ratio(compare):
    old = [Network(name).result() for name in "ab"]
    new = [respecified(Network(name).result(change={"*": 2}, device_name="H100"), device="cuda") for name in "ab"]
    text, found = compare(old, new)
    assert (found["a"]["verdict"], found["a"]["ratio"]) == ("incomparable", pytest.approx(2))
    assert "device: none → H100" in text
    assert "B is 0.50× as fast as A in 2 runs" in text and "incomparable" not in text


def test_the_environment_is_listed_and_is_no_obstacle(compare):
    def run(driver, **machine):
        gpus = [Gpu(name="H100", uuid=driver, driver=driver, memory_bytes=None)]
        return respecified(network.result(gpus=gpus, device_name="H100", **machine), device="cuda")

    network = Network()
    _, found = compare([run("570", threads=2)], [run("580", threads=1, change={"*": 1.5}, hostname="n2")], expect=3)
    assert [fact["name"] for fact in found["net"]["differences"]] == ["driver", "threads", "host"]


def test_memory_growth_is_reported_without_an_alarm(compare):
    def holding(name, resident, device):
        memory = replace(TEMPLATE.memory, cpu_peak_bytes=int(resident), device_peak_bytes=device and int(device))
        return replace(Network(name).result(), memory=memory)

    old = [holding("grows", 1e9, 1e9), holding("jitters", 1e9, None)]
    text, found = compare(old, [holding("grows", 1.5e9, 1.05e9), holding("jitters", 1.05e9, 1e9)])
    assert [growth["name"] for growth in found["grows"]["memory_growth"]] == ["cpu_peak_bytes", "device_peak_bytes"]
    assert found["jitters"]["memory_growth"] == []
    assert "Resident memory grew from 1 GB to 1.5 GB" in text


def test_page_faults_alone_are_no_regression():
    network = Network()
    old, new = network.result(), network.result(change={"*": 1.2})

    def verdict(system_ms):
        sides = ((old, 0.0), (new, system_ms))
        pair = [replace(side, timing=replace(side.timing, system_ms=ms)) for side, ms in sides]
        return compare_results([pair], 0.02)[0].verdict

    assert (verdict(0.0), verdict(6.0)) == ("slower", "inconclusive")


def test_one_process_gives_no_interval_and_compiling_no_layers(compare):
    lone, fused = Network("lone"), Network("fused")
    new = [lone.result(change={"*": 2}, processes=1), respecified(fused.result(change={"Conv2d": 0.5}), compile=True)]
    _, found = compare([lone.result(processes=1), fused.result()], new)
    assert (found["lone"]["verdict"], found["lone"]["ci95"]) == ("inconclusive", None)
    assert (found["fused"]["verdict"], found["fused"]["layers"]) == ("faster", [])


def test_the_latest_of_several_runs_counts_and_a_damaged_one_is_named(compare, tmp_path):
    network = Network()
    old = [network.result(night=1), network.result(change={"*": 9})]
    new = [network.result(night=4), network.result(change={"*": 9}, night=3)]
    (save(tmp_path / "new") / "cut.json").write_text("{")
    text, found = compare(old, new)
    assert (found["net"]["old_id"], found["net"]["new_id"]) == (old[0].id, new[0].id)
    assert "Skipped: " in text


def test_released_results_compare_and_their_profile_explains(cli, tmp_path):
    assert "1 incomparable, 1 same" in cli("compare", RELEASED.parent, RELEASED.parent)

    def stored_as(name, extra_ms):
        layers = [replace(layer) for layer in TEMPLATE.profile.layers]
        layers[-1].self_forward_ms += extra_ms
        samples = [[TEMPLATE.timing.median_ms * factor + extra_ms] for factor in (0.99, 1, 1.01)]
        timing = replace(TEMPLATE.timing, median_ms=samples[1][0], samples_ms=samples)
        store.write(tmp_path / name, replace(TEMPLATE, timing=timing, profile=replace(TEMPLATE.profile, layers=layers)))
        return name

    text = cli("compare", stored_as("a.json", 0), stored_as("b.json", 2 * TEMPLATE.timing.median_ms), expect=3)
    assert f"ms in {TEMPLATE.profile.layers[-1].path} (" in text


@given(st.text("ab |`\\*_<>[]()@#&!~\n\x1b", min_size=1))
def test_names_and_errors_stay_text_in_markdown(text):
    network = Network(text, layers=6)
    network.paths[0] = text
    pairs = [(network.result(), network.result(change={text: 3}, torch=text))]
    pairs.append((network.result(), failed(network.result(), error=text)))
    page = comparison_markdown(compare_results(pairs, 0.02), 0.02)
    html = MarkdownIt().enable(["table", "strikethrough"]).render(page)
    shown = escape(printable(text), quote=False)
    assert html.count(f"<td><code>{shown} train") == 2
    for part in (f"ms in <code>{shown}</code>", f"→ <code>{shown}</code>", f"<code>New: failed: {shown}</code>"):
        assert part in html


def test_a_layer_s_share_gets_a_note_when_the_machine_changed_too_much_for_a_verdict(compare):
    network = Network()
    network.paths[7] = "a\x1b"
    old, new = network.result(), network.result(change=network.adding("a\x1b", 0.1) | {"*": 0.55})
    new = replace(new, timing=replace(new.timing, samples_ms=[[8], [18], [40]]))
    text, found = compare([old], [new])
    assert (found["net"]["verdict"], found["net"]["layers"]) == ("inconclusive", [])
    assert "most of all for a\\x1b, but" in text


def test_layers_are_not_said_to_change_together_by_far_less_than_the_step(compare):
    network = Network()
    old, new = network.result(), network.result(change={"*": 1.1})
    steps_ms = [[10 * ms for ms in steps] for steps in new.timing.samples_ms]
    disturbed = replace(new, timing=replace(new.timing, median_ms=10 * new.timing.median_ms, samples_ms=steps_ms))
    text, _ = compare([old], [disturbed], expect=3)
    assert "may have been disturbed" in text and "changed by about" not in text


def test_names_cannot_steer_the_terminal(compare):
    network = Network("\x1b[2Jnet")
    network.paths[0] = "\x1b[31m"
    text, _ = compare([network.result()], [network.result(change={"\x1b[31m": 5}, torch="\x1b")], expect=3)
    assert ("\x1b" in text, "\\x1b[31m" in text) == (False, True)


@pytest.mark.parametrize("spelling", ["5%", "5", "0.05", "5 %"])
def test_spellings_of_the_threshold(cli, spelling):
    assert "threshold of 5%" in cli("compare", RELEASED, RELEASED, "--threshold", spelling)


def test_wrong_usage(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.json").write_text("{")
    for arguments, message in {
        ("nowhere",): "There is no file, folder or sweep 'nowhere'",
        ("empty",): "holds no result",
        ("cut.json",): "not a benchsuite result",
        (RELEASED, "--threshold", "0.5"): "write 0.5% or 50%",
        (RELEASED, "--threshold", "nan"): "expected a percentage",
        (RELEASED, "--markdown", "no/such.md"): "--markdown",
    }.items():
        assert message in cli("compare", RELEASED, *arguments, expect=2)
    assert "holds no result" in cli("run", "resnet18", "--baseline", "empty", expect=2)
    assert "Add --baseline" in cli("run", "resnet18", "--threshold", "5%", expect=2)
    assert not (tmp_path / "results").exists()


def test_each_kind_of_machine_is_compared_with_itself(compare):
    network = Network()
    old = [network.result(cpu="A"), network.result(cpu="B", night=1)]
    new = [network.result(cpu="B", night=3), network.result(cpu="A", change={"*": 2}, night=2)]
    assert "1 slower, 1 same" in compare(old, new, "--threshold", "10%", expect=3)[0]


@pytest.mark.parametrize(
    ("status", "spec", "verdict", "expect"),
    [
        ("unsupported", {}, "broken", 3),
        ("cancelled", {}, "missing", 1),
        ("oom", {"batch_size": 4096}, "incomparable", 1),
        ("unsupported", {"device": "cuda"}, "incomparable", 1),
    ],
)
def test_only_the_same_work_can_break(compare, status, spec, verdict, expect):
    network = Network()
    new = replace(respecified(failed(network.result(), status), **spec), machine=None)
    assert compare([network.result()], [new], expect=expect)[1]["net"]["verdict"] == verdict


def test_compiled_runs_are_compared_by_their_operators(compare):
    network = Network()
    network.paths = network.kinds = [f"aten::op{number}" for number in range(60)]

    def compiled(result):
        return replace(respecified(result, compile=True), operator_samples=result.layer_samples, layer_samples=None)

    before, after = network.result(), network.result(change=network.adding("aten::op7", 0.3))
    text, found = compare([compiled(before)], [compiled(after)], expect=3)
    assert [layer["path"] for layer in found["net"]["layers"]] == ["aten::op7"]
    assert "operators and kernels are compared instead" in text


def with_flops(result, flops):
    root, *others = TEMPLATE.profile.layers
    layers = [replace(root, forward_flops=flops, backward_flops=None), *others]
    return replace(result, profile=replace(TEMPLATE.profile, layers=layers))


def test_more_flops_are_reported_and_fail_only_if_asked(compare, cli, tmp_path):
    network = Network()
    old, new = [with_flops(network.result(), 96_500_000)], [with_flops(network.result(), 120_600_000)]
    text, found = compare(old, new, "--markdown", "out.md")
    assert found["net"]["counters"] == [{"name": "flops", "old": 96_500_000, "new": 120_600_000}]
    assert "FLOPs: 96.5 M → 121 M" in text and "FLOPs" in (tmp_path / "out.md").read_text().partition("<details>")[0]
    assert "because of --fail-on flops" in compare(old, new, "--fail-on", "flops", expect=3)[0]
    assert 'failures="1"' in cli("report", "out", "--format", "junit")
    assert "96,500,000 → 96,500,001" in compare(old, [with_flops(new[0], 96_500_001)])[0]
    compare(old, [with_flops(new[0], 5)], "--fail-on", "flops")


@pytest.mark.parametrize("kind", ["slower", "broken", "memory", "missing"])
def test_fail_on_chooses_the_exit_status_and_the_failures_in_junit(compare, tmp_path, kind):
    old = {name: Network(name).result() for name in ("slower", "broken", "memory", "missing", "<a>\x1b&")}
    grown = replace(TEMPLATE.memory, cpu_peak_bytes=2**40)
    new = [Network("slower").result(change={"*": 2}), failed(old["broken"]), replace(old["memory"], memory=grown)]
    compare(old.values(), new, "--fail-on", "flops")
    compare(old.values(), new, "--fail-on", f"flops,{kind}", "--junit", "out.xml", expect=3)
    cases = ElementTree.parse(tmp_path / "out.xml").findall(".//testcase")
    failures = {case.get("classname") for case in cases if case.find("failure") is not None}
    assert (len(cases), failures) == (5, {kind, "<a>\\x1b&"} if kind == "missing" else {kind})


def test_the_step_summary_is_appended_to_and_never_grows_too_large(compare, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := tmp_path / "summary"))
    summary.write_text("An earlier step\n")
    sides = [Network().result()], [Network().result(change={"*": 2})]
    compare(*sides, expect=3)
    assert summary.read_text().startswith("An earlier step\n### Benchmarks: 1 slower")
    summary.write_text("x" * (2**20 - 1100))
    compare(*sides, expect=3)
    assert summary.stat().st_size < 2**20 and summary.read_text().endswith("too long for this summary.\n")


@pytest.mark.parametrize("seed", range(5))
def test_under_load_no_layer_is_named_and_the_text_says_why(compare, seed):
    network = Network(seed=seed)
    factors = dict(zip(network.paths, network.random.uniform(1.6, 4.8, 60), strict=True)) | {"block3.0": 9.7}
    text, found = compare([network.result()], [network.result(change=factors)], expect=3)
    assert (found["net"]["layers"], "load or a global setting hides the cause" in text) == ([], True)
    assert "changed by about" not in text
