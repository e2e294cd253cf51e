import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layers import Fn, by_name, dawdle, eval_step, resnet18
from stopwatch import Stopwatch
from torch import nn

import benchsuite
from benchsuite.errors import UsageError

PARAMETERS = 11_689_512


@pytest.fixture
def resnet():
    return resnet18()[1]


def names(table):
    return [row["name"] for row in table.rows]


def summed(table, column):
    return sum(row[column] or 0 for row in table.rows if not row.get("depth"))


@pytest.mark.parametrize("step", [None, 1, 2])
@pytest.mark.parametrize("view", ["tree", "type", "operator", "line", "stack"])
def test_each_view_adds_up(resnet, view, step):
    table, root = resnet.query(view, step=step), resnet.to_dict()["layers"][0]
    assert summed(table, "share") == pytest.approx(1)
    assert summed(table, "flops") == root["forward_flops"] + root["backward_flops"]


def test_types_hold_their_layers_own_work(resnet):
    rows = by_name(resnet.query("type"))
    assert [(rows[name]["layers"], rows[name]["calls"]) for name in ("Conv2d", "ReLU")] == [(20, 20), (9, 17)]
    assert (rows["Linear"]["params"], rows["BasicBlock"]["params"]) == (513_000, 0)
    assert summed(resnet.query("type"), "params") == PARAMETERS


def test_operators_of_some_layers(resnet):
    assert by_name(resnet.query("operator"))["aten::conv2d"]["calls"] == 20
    rows = by_name(resnet.query("operator", within="layer1", type="Conv2d"))
    assert {name: rows[name]["calls"] for name in rows if "conv" in name or "norm" in name} == {
        "aten::conv2d": 4,
        "aten::convolution_backward": 4,
    }
    assert rows["aten::conv2d"]["flops"] == 4 * 2 * (2 * 64 * 16 * 16) * (64 * 9)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"depth": 0, "hide": r"\(.*(loss|optimizer|attributed)\)"}, ["(model)"]),
        ({"name": "layer[12]"}, ["layer1", "layer2"]),
        ({"type": "Linear|MaxPool2d"}, ["maxpool", "fc"]),
        ({"within": "layer4", "depth": 2}, ["layer4", "layer4.0", "layer4.1"]),
        ({"min_params": 4e6}, ["(model)", "layer4", "layer4.1"]),
        ({"min_flops": 4.5e8}, ["(model)", "layer1"]),
        ({"type": "BatchNorm2d", "min_bytes": 500_000}, ["bn1"]),
        ({"min_ms": 1e9}, []),
        ({"name": r"layer\d", "order_by": "params"}, ["layer4", "layer3", "layer2", "layer1"]),
        ({"type": "Conv2d", "order_by": "params", "top": 1}, ["layer4.0.conv2"]),
        ({"depth": 1, "name": "[a-f].*", "order_by": "name"}, ["avgpool", "bn1", "conv1", "fc"]),
    ],
)
def test_filters_and_order(resnet, options, expected):
    assert names(resnet.query(**options)) == expected


@given(
    st.sampled_from(["tree", "type", "operator", "line", "stack", "flow"]),
    st.fixed_dictionaries(
        {},
        optional={
            "name": st.sampled_from([".*1.*", ".*[cC]onv.*"]),
            "hide": st.sampled_from(["layer.", ".*forward", "aten::add_"]),
            "min_ms": st.floats(0, 2),
            "min_flops": st.integers(0, 10**8),
            "top": st.integers(1, 30),
            "order_by": st.sampled_from(["name", "flops", "peak_bytes", "backward_ms"]),
        },
    ),
)
def test_filtering_rows_changes_no_value(view, options):
    profile = resnet18()[1]
    whole, part = (profile.query(view, **given).rows for given in ({}, options))
    values = [row | {"depth": 0} for row in whole]
    assert all(row | {"depth": 0} in values for row in part)
    assert len(part) <= options.get("top", len(whole))
    assert all(row["total_ms"] >= options.get("min_ms", 0) for row in part)


def test_a_hidden_row_s_children_move_up_and_keep_their_names(resnet):
    table = resnet.query(within="layer1", hide=r"layer1\.\d", type="Sequential|Conv2d", columns="params")
    assert [(row["name"], row["depth"]) for row in table.rows[:2]] == [("layer1", 0), ("layer1.0.conv1", 1)]
    assert table.columns == ["name", "depth", "params"]
    assert "├─ 0.conv1  36.9 k" in str(table)


def test_repeated_blocks_fold_into_their_sums(resnet):
    whole, folded = by_name(resnet.query()), by_name(resnet.query(fold=True))
    assert (folded["layer1.0–1"]["repeats"], folded["layer2.0"]["repeats"]) == (2, None)
    for column in ("total_ms", "flops", "params", "calls"):
        parts = [whole[f"layer1.{block}.conv2"][column] for block in (0, 1)]
        assert folded["layer1.0–1.conv2"][column] == pytest.approx(sum(parts))
    assert folded["layer1.0–1"]["peak_bytes"] == max(whole[f"layer1.{block}"]["peak_bytes"] for block in (0, 1))
    assert "layer1.0" in names(resnet.query(fold=True, hide=r"layer1\.1\.conv1"))


def test_folds_nest_and_tied_weights_are_not_added():
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))) for _ in range(2)))
    rows = by_name(benchsuite.profile(model, eval_step(model, torch.ones(4)), 1).query(fold=True))
    assert (rows["0–1.0–2"]["repeats"], rows["0–1.0–2"]["params"]) == (6, 96)
    model = model[0]
    model[1].weight = model[2].weight = model[0].weight
    tied = benchsuite.profile(model, eval_step(model, torch.ones(4)), 1).query(fold=True, columns="params")
    assert [row["params"] for row in tied.rows[:2]] == [16, None]


def test_one_step_or_the_mean():
    turns, watch, slow = itertools.count(), Stopwatch(), Fn(lambda _, x: dawdle(x, 25, 0))
    model = Fn(lambda m, x: [watch(m.slow, x) for _ in range(1 + next(turns) % 2)], slow=slow)
    profile = benchsuite.profile(model, eval_step(model, torch.ones(1)), 2, operators=True, stacks=True)
    for view, name in (("tree", "slow"), ("operator", "tests::dawdle"), ("line", ".*<lambda>")):
        mean, *steps = (profile.query(view, name=name, step=step).rows[0] for step in (None, 1, 2))
        assert (mean["calls"], sorted(row["calls"] for row in steps)) == (1.5, [1, 2])
        assert all(watch.allows(row["total_ms"] / row["calls"], 25) for row in steps)
        assert mean["total_ms"] == pytest.approx((steps[0]["total_ms"] + steps[1]["total_ms"]) / 2)
    assert profile.query(step=1, columns=["forward_sd_ms"]).rows[0]["forward_sd_ms"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "types"}, "Did you mean type.*tree, type, operator, line, stack, flow"),
        ({"columns": ["flop"]}, "Did you mean flops.*choices are: name, type"),
        ({"view": "operator", "min_params": 1}, "'params' is not a valid column of the operator view"),
        ({"order_by": "speed"}, "choices are.*total_ms"),
        ({"order_by": "host_ms"}, "did not measure host_ms"),
        ({"name": "*conv"}, "not a valid regular expression.*names are: .model., conv1"),
        ({"type": "("}, "not a valid regular expression.*names are: ResNet, Conv2d"),
        ({"min_time": 1}, "Did you mean min_"),
        ({"min_ms": float("nan")}, "at least 0"),
        ({"step": 3}, "steps 1 to 2"),
        ({"step": 0}, "at least 1"),
        ({"view": "type", "fold": True}, "Only the tree"),
        ({"view": "line", "depth": 1}, "has no depth"),
    ],
)
def test_a_bad_query_names_the_choices(resnet, options, message):
    with pytest.raises(UsageError, match=message):
        resnet.query(**options)


def test_a_regex_that_matches_nothing_says_what_there_is(resnet):
    assert "No row is left.\ntype 'Conv' matches no whole name. The names are: ResNet, Conv2d" in str(
        resnet.query(type="Conv")
    )


def test_what_was_not_recorded_is_refused_with_the_way_to_get_it():
    model = nn.Linear(2, 2)
    with benchsuite.Profiler(model) as profiler:
        model(torch.ones(2))
    lacking = [{"view": "operator"}, {"view": "line"}, {"view": "flow"}, {"step": 1}, {"min_flops": 1}]
    for options, message in zip(lacking, ["--profile", "--stacks", "--flow", "only means", "flops"], strict=True):
        with pytest.raises(UsageError, match=message):
            profiler.profile.query(**options)
    assert profiler.profile.query().rows[0]["flops"] is None


def test_uncounted_flops_are_null_and_noted():
    model = Fn(lambda _, x: torch.fft.rfft(x))
    table = benchsuite.profile(model, eval_step(model, torch.ones(8)), 1, stacks=True).query("operator")
    assert (table.rows[0]["flops"], table.notes) == (None, ["FLOPs leave out aten::_fft_r2c."])


def test_a_shared_module_s_work_goes_to_the_block_that_called_it():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared, shared, nn.ReLU()))
    profile = benchsuite.profile(model, eval_step(model, torch.ones(1, 4)), 1, operators=True, stacks=True, flow=True)
    for view in ("operator", "line", "stack"):
        assert [summed(profile.query(view, within=block), "flops") for block in "01"] == [32, 64]
    blocks = profile.query("flow", depth=1)
    assert [row["flops"] for row in blocks.rows] == [32, 64]
    for table in (blocks, profile.query("type", within="0")):
        assert table.notes[0].endswith("own paths: 0.0.")
    assert profile.query("type").notes == resnet18()[1].query("flow", depth=1).notes == []


def test_a_block_in_the_flow_holds_only_the_types_that_were_chosen(resnet):
    rows = by_name(resnet.query("flow", depth=1, type="BatchNorm2d", columns="params"))
    assert (rows["layer1"]["params"], "fc" in rows) == (4 * 128, False)
