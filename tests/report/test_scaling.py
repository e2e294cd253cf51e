from dataclasses import replace

from reported import on_ranks, real_profile, save_sweep


def scaling_in_markdown(cli, tmp_path, results):
    cli("report", save_sweep(tmp_path / "results", "a", results), "-o", "report.md")
    return (tmp_path / "report.md").read_text().partition("Scaling of")[2].partition("## ")[0]


def test_ranks_with_the_same_batch(cli, tmp_path):
    assert "| 1.60× | 80% |" in scaling_in_markdown(cli, tmp_path, [on_ranks(1, 100), on_ranks(2, 125)])


def test_a_script_that_divides_its_batch_among_the_ranks(cli, tmp_path):
    whole = real_profile()
    root, *rest = whole.layers
    half = replace(whole, layers=[replace(root, forward_flops=root.forward_flops // 2), *rest])
    results = [on_ranks(1, 100, whole, kind="script"), on_ranks(2, 62.5, half, kind="script")]
    assert "| 1.60× | 80% |" in scaling_in_markdown(cli, tmp_path, results)


def test_a_script_without_a_profile_has_no_efficiency(cli, tmp_path):
    table = scaling_in_markdown(cli, tmp_path, [on_ranks(1, 100, kind="script"), on_ranks(2, 62.5, kind="script")])
    assert "62.5" in table and "×" not in table
