"""A section is built once, so the terminal, Markdown and the page agree."""

import re
from dataclasses import replace

from reported import real_profile, save_sweep, with_spec
from simulated import TEMPLATE, save

from benchsuite.results.modes import Cause, ScriptSteps


def in_each_format(cli, tmp_path, command, path):
    cli("report", path)
    return cli(command, path), cli("report", path, "--format", "md"), (tmp_path / "report.html").read_text()


def with_layer(tmp_path, **fields):
    profile = real_profile()
    layers = [replace(layer, **fields) if layer.path == "first.own" else layer for layer in profile.layers]
    return next(save(tmp_path / "run", replace(TEMPLATE, profile=replace(profile, layers=layers))).iterdir())


def test_flops_that_leave_out_other_threads_are_a_lower_bound(cli, tmp_path):
    for output in in_each_format(cli, tmp_path, "show", with_layer(tmp_path, other_threads=True)):
        assert "≥33.6 M" in output


def test_flops_that_were_not_counted_at_all_have_no_lower_bound(cli, tmp_path):
    file = with_layer(tmp_path, forward_flops=None, backward_flops=None, uncounted=["aten::new"])
    for output in in_each_format(cli, tmp_path, "show", file):
        assert "≥-" not in output


def test_each_cause_of_slow_steps_has_a_line(cli, tmp_path):
    causes = [Cause(work=work, where="", text="", share=0.1, ms=5) for work in ("logging", "checkpoint")]
    [file] = save(tmp_path / "run", replace(TEMPLATE, script=ScriptSteps(ends_at="step", slow_steps=causes))).iterdir()
    for output in in_each_format(cli, tmp_path, "show", file):
        assert re.search(r"of the steps(\n +|<br>)checkpoint adds", output)


def test_the_serving_table_aligns_its_numbers_and_quotes_the_model_s_unit(cli, tmp_path):
    def served(ms, **spec):
        timing = replace(TEMPLATE.timing, median_ms=ms, p50_ms=ms, throughput=1000 / ms, throughput_unit="<b>")
        return with_spec(replace(TEMPLATE, id=str(ms), timing=timing), test="eval", **spec)

    sweep = save_sweep(tmp_path / "results", "a", [served(5), served(500, quantize="int8-dynamic")])
    text, markdown, page = (each.partition("Serving")[2] for each in in_each_format(cli, tmp_path, "status", sweep))
    header, _, fast, slow = text.splitlines()[2:6]
    assert header.index("p50 ms") + 6 == fast.index("5.000") + 5 == slow.index("500.000") + 7
    assert "| `200 <b>/s` |" in markdown and ">200 &lt;b&gt;/s<" in page
