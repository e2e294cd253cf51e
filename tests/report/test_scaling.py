from dataclasses import replace

from reported import real_profile, save_sweep, with_spec
from simulated import TEMPLATE, ranks_of


def on(ranks, ms, profile=None, **spec):
    result = replace(TEMPLATE, id=str(ranks), timing=replace(TEMPLATE.timing, median_ms=ms), profile=profile)
    return with_spec(replace(result, distributed=ranks_of(ranks)), ranks=ranks, **spec)


def scaling_in_markdown(cli, tmp_path, results):
    cli("report", save_sweep(tmp_path / "results", "a", results), "-o", "report.md")
    return (tmp_path / "report.md").read_text().partition("Scaling of")[2].partition("## ")[0]


def test_ranks_with_the_same_batch(cli, tmp_path):
    assert "| 1.60× | 80% |" in scaling_in_markdown(cli, tmp_path, [on(1, 100), on(2, 125)])


def test_a_script_that_divides_its_batch_among_the_ranks(cli, tmp_path):
    whole = real_profile()
    root, *rest = whole.layers
    half = replace(whole, layers=[replace(root, forward_flops=root.forward_flops // 2), *rest])
    results = [on(1, 100, whole, kind="script"), on(2, 62.5, half, kind="script")]
    assert "| 1.60× | 80% |" in scaling_in_markdown(cli, tmp_path, results)


def test_a_script_without_a_profile_has_no_efficiency(cli, tmp_path):
    table = scaling_in_markdown(cli, tmp_path, [on(1, 100, kind="script"), on(2, 62.5, kind="script")])
    assert "62.5" in table and "×" not in table
