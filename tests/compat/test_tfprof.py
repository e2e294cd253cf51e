"""tfprof's nine names and four views, on resnet18."""

import json

import pytest
import torch
from layers import Fn, eval_step, resnet18
from readers import pprof_top
from torch import nn

import benchsuite
from benchsuite.compat import tfprof
from benchsuite.compat.tfprof import ProfileOptionBuilder as Builder

PARAMETERS = 11_689_512
VIEWS = {"scope": "profile_name_scope", "graph": "profile_graph", "op": "profile_operations", "code": "profile_python"}


def quiet(options=None):
    return Builder(options).with_empty_output()


def view(builder, cmd="scope", **more):
    return tfprof.profile(*resnet18(), cmd=cmd, options=builder.build(), **more)


def nodes(top):
    found = [top]
    for node in found:
        found += node.children
    return found


def named(top):
    return {node.name: node for node in nodes(top)}


def children(node):
    return [child.name for child in node.children]


def test_trainable_parameters_need_no_run(capsys):
    top = tfprof.profile(resnet18()[0])
    assert (type(top), top.total_parameters, top.total_exec_micros) == (tfprof.GraphNodeProto, PARAMETERS, None)
    assert (children(named(top)["fc"]), named(top)["fc.bias"].parameters) == (["fc.bias", "fc.weight"], 1000)
    assert "relu" not in named(top) and "\n  fc (0/513 k params)\n" in capsys.readouterr().out
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].bias.requires_grad_(False)
    model[1].weight = model[0].weight
    assert tfprof.profile(model).total_parameters == 6


@pytest.mark.parametrize("cmd", VIEWS)
def test_the_four_views_have_the_same_totals(cmd):
    model, run_meta = resnet18()
    profiler = tfprof.Profiler(model)
    profiler.add_step(0, run_meta)
    top, root = getattr(profiler, VIEWS[cmd])(quiet().build()), run_meta.to_dict()["layers"][0]
    assert type(top) is (tfprof.GraphNodeProto if cmd in ("scope", "graph") else tfprof.MultiGraphNodeProto)
    assert top == view(quiet(), cmd) == type(top).from_json(top.to_json())
    flops = root["forward_flops"] + root["backward_flops"]
    assert (top.total_parameters, top.total_float_ops, top.total_accelerator_exec_micros) == (PARAMETERS, flops, None)
    assert view(quiet(Builder.float_operation()), cmd).total_float_ops == flops
    assert 0 < view(quiet(Builder.time_and_memory()), cmd).total_exec_micros <= top.total_exec_micros * (1 + 1e-9)
    for node in nodes(top):
        assert node.total_exec_micros == pytest.approx(
            node.exec_micros + sum(c.total_exec_micros for c in node.children)
        )


def test_scope_has_the_profile_s_values():
    layers = {layer["path"]: layer for layer in resnet18()[1].to_dict()["layers"]}
    found = named(view(quiet()))
    assert found["layer2"].total_exec_micros == pytest.approx(
        1000 * (layers["layer2"]["forward_ms"] + layers["layer2"]["backward_ms"])
    )
    conv = found["conv1"]
    assert (conv.input_shapes, conv.devices, conv.run_count) == ([[2, 3, 64, 64]], ["cpu"], 1)
    assert conv.output_bytes == conv.residual_bytes == 2 * 64 * 32 * 32 * 4 <= conv.peak_bytes <= conv.requested_bytes


def test_in_the_graph_children_are_inputs():
    top = view(quiet(), "graph")
    found = named(top)
    assert "fc" in children(top) and len(found) == len(nodes(top))
    assert children(found["bn1"]) == ["bn1.bias", "bn1.weight", "conv1"]
    assert children(found["layer2.0"]) == ["layer2.0.bn2", "layer2.0.downsample.1"]


def test_a_graph_deeper_than_python_s_stack():
    model = nn.Sequential(*(nn.ReLU() for _ in range(1100)))
    run_meta = benchsuite.profile(model, eval_step(model, torch.ones(1)), 1, flow=True)
    top = tfprof.profile(model, run_meta, cmd="graph", options=quiet().with_max_depth(2000).build())
    assert (top.total_run_count, children(named(top)["1"])) == (1101, ["0"])


def test_op_and_code():
    top = view(quiet().order_by("float_ops").with_max_depth(2), "op")
    assert children(top) == ["aten::convolution_backward", "aten::conv2d"]
    assert (top.children[1].run_count, len(top.children[1].graph_nodes)) == (20, 20)
    assert "Parameter" in children(view(quiet().with_min_occurrence(60), "op"))
    assert len(view(quiet().with_min_occurrence(60), "op").children) == 1
    lines = view(
        quiet(Builder.float_operation())
        .with_node_names(show_name_regexes=[r".*ResNet._forward_impl"])
        .account_displayed_op_only(False),
        "code",
    )
    assert len(lines.children) == 6 and lines.children[0].name.startswith("torchvision/models/resnet.py:")


def test_name_filters_change_what_is_shown_and_type_filters_the_totals():
    def shown(displayed_only=False, **names):
        regexes = {f"{kind}_name_regexes": [regex] for kind, regex in names.items()}
        return view(quiet().with_node_names(**regexes).account_displayed_op_only(displayed_only))

    assert children(shown(show="layer")) == []
    assert (children(top := shown(show=r"layer[12]")), top.total_parameters) == (["layer1", "layer2"], PARAMETERS)
    assert shown(True, show=r"fc\.bias").total_parameters == 1000
    assert {"layer1.0", "layer1.1"} < set(children(shown(hide="layer1")))
    trimmed = named(shown(trim="fc"))["fc"]
    assert (trimmed.children, trimmed.total_parameters) == ([], 513_000)
    started = view(quiet().with_node_names(["layer3"]).with_max_depth(1))
    assert list(named(started)) == ["_TFProfRoot", "layer3", "layer3.0", "layer3.1"]
    linear = view(quiet().with_accounted_types(["Linear"]))
    assert (children(linear), linear.total_float_ops) == (["fc"], 3 * 2 * 2 * 512 * 1000)
    with pytest.warns(match="matches no type.*Conv2d"):
        view(quiet().with_accounted_types(["Conv2D"]))


def test_least_values_and_order():
    top = view(quiet().with_min_parameters(600_000).order_by("params").with_max_depth(1))
    assert children(top) == ["layer4", "layer3"]
    assert children(view(quiet().with_min_float_operations(4.5e8))) == ["layer1"]
    assert (
        children(view(quiet().with_min_execution_time(1e12))) == children(view(quiet().with_min_memory(0, 1e12))) == []
    )


def test_one_step_or_the_mean_of_all():
    model = nn.Linear(4, 4)
    profiler = tfprof.Profiler(model)
    for step, rows in ((3, 1), (7, 3)):
        profiler.add_step(step, benchsuite.profile(model, eval_step(model, torch.ones(rows, 4)), 1))
    flops = [profiler.profile_name_scope(quiet().with_step(step).build()).total_float_ops for step in (3, 7, -1)]
    assert flops == [32, 96, 64]
    assert list(json.loads(profiler.serialize_to_string())["steps"]) == ["3", "7"]
    with pytest.raises(ValueError, match=r"\[3, 7, -1\]"):
        profiler.profile_name_scope(quiet().with_step(0).build())


def test_outputs(tmp_path, capsys):
    attributes = ["micros", "cpu_micros", "bytes", "peak_bytes", "residual_bytes", "output_bytes", "params"]
    every = Builder().select([*attributes, "float_ops", "occurrence", "device", "op_types", "input_shapes"])
    top = view(every.with_file_output(tmp_path / "a.txt"))
    view(every.with_stdout_output())
    assert capsys.readouterr().out == (tmp_path / "a.txt").read_text()
    assert "cpu, Conv2d, [2×3×64×64])" in (tmp_path / "a.txt").read_text()
    view(Builder().with_timeline_output(tmp_path / "a.json").with_max_depth(1))
    spans = {e["name"]: e.get("dur") for e in json.loads((tmp_path / "a.json").read_text())["traceEvents"]}
    assert spans["layer1"] == pytest.approx(named(top)["layer1"].total_exec_micros, abs=0.2)
    view(Builder().with_pprof_output(tmp_path / "a.pb.gz"), "code")
    assert pprof_top(tmp_path / "a.pb.gz", "flops")["_TFProfRoot"][1] == top.total_float_ops


@pytest.mark.parametrize("cmd", VIEWS)
def test_a_user_s_log_adds_types_and_overrides_flops(cmd):
    op_log = tfprof.OpLogProto(log_entries=[{"name": "fc", "float_ops": 7, "types": ["mine"]}])
    entry = op_log.log_entries.add()
    entry.name, entry.float_ops = "layer1", 5
    entry.types.append("mine")
    assert view(quiet().with_accounted_types(["mine"]), cmd, op_log=op_log).total_float_ops == 12


def test_write_op_log(tmp_path):
    model, run_meta = resnet18()

    def written(**arguments):
        tfprof.write_op_log(model, tmp_path / "logs", **arguments)
        op_log = tfprof.OpLogProto.from_json((tmp_path / "logs" / "tfprof_log").read_text())
        return op_log, {entry.name: entry for entry in op_log.log_entries}

    op_log, entries = written(run_meta=run_meta, op_log=tfprof.OpLogProto(log_entries=[{"name": "fc", "types": ["a"]}]))
    assert (entries["fc"].types, "_trainable_variables" in entries["fc.bias"].types) == (["Linear", "a"], True)
    assert "x = self.fc(x)" in [trace.line for trace in entries["fc"].code_def.traces]
    without_a_run = tfprof.profile(model, op_log=op_log, options=quiet(Builder.float_operation()).build())
    assert without_a_run.total_float_ops == view(quiet()).total_float_ops
    assert (written()[1]["fc"].float_ops, written()[1]["fc"].code_def.traces[0].function) == (None, "forward")
    assert written(add_trace=False)[1]["fc"].code_def is None


def test_advise(capsys):
    advice = tfprof.advise(*resnet18())
    assert advice == tfprof.AdviceProto.from_json(advice.to_json())
    assert list(advice.checkers) == ["AcceleratorUtilizationChecker", "ExpensiveOperationChecker", "OperationChecker"]
    operators, scopes, lines = (report.splitlines() for report in advice.checkers["ExpensiveOperationChecker"].reports)
    assert [len(top) for top in (operators, scopes, lines)] == [3, 3, 3] and "aten::conv" in "".join(operators)
    assert scopes[0] in capsys.readouterr().out
    model = Fn(lambda _, x: x.item())
    run_meta = benchsuite.profile(model, eval_step(model, torch.ones(1)), 1, stacks=True)
    assert "waits" in tfprof.advise(model, run_meta, {"OperationChecker": {}}).checkers["OperationChecker"].reports[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"select": ["tensor_value"]}}, "no meaning in PyTorch"),
        ({"options": {"select": ["micro"]}}, "Did you mean micros.*choices are: name, micros"),
        ({"options": {"select": "micros"}}, "the same type as"),
        ({"options": {"dump_to_file": "a"}}, "not a valid tfprof option.*choices are: max_depth"),
        ({"options": {"output": "file"}}, "choices are: none, stdout"),
        ({"options": {"min_accelerator_micros": 1}}, "accelerator_exec_micros was not measured"),
        ({"options": {"hide_name_regexes": ["["]}}, "not a valid regular expression.*names are: _TFProfRoot, conv1"),
        ({"cmd": "ops"}, "scope, graph, op, code"),
        ({"run_meta": None, "options": Builder.float_operation()}, "float_ops was not measured"),
        ({"run_meta": None, "cmd": "graph"}, "needs a run"),
        ({"model": nn.ReLU()}, "a different model"),
        ({"op_log": tfprof.OpLogProto(log_entries=[{"name": "conv"}])}, "Did you mean conv1"),
    ],
)
def test_nothing_is_silently_ignored(arguments, message):
    with pytest.raises(ValueError, match=message):
        tfprof.profile(**dict(zip(("model", "run_meta"), resnet18(), strict=True)) | arguments)


def test_a_checker_without_meaning():
    with pytest.raises(ValueError, match="no meaning in PyTorch"):
        tfprof.advise(*resnet18(), {"JobChecker": {}})


def test_what_was_not_measured_is_never_zero():
    model = nn.Sequential(nn.ReLU(), torch.compile(nn.Sequential(nn.Linear(8, 8)), backend="eager"))
    run_meta = benchsuite.profile(model, eval_step(model, torch.ones(1, 8)), 1, operators=True, stacks=True)
    flops = quiet(Builder.float_operation()).build()
    scope = tfprof.profile(model, run_meta, options=flops)
    assert (scope.total_float_ops, named(scope)["1.0"].total_float_ops) == (128, None)
    with pytest.warns(match="float_ops leave out"):
        assert tfprof.profile(model, run_meta, cmd="op", options=flops).total_float_ops is None
    with pytest.warns(match="exec_micros leave out"):
        lines = nodes(tfprof.profile(model, run_meta, cmd="code", options=quiet().build()))
    assert [node.total_exec_micros for node in lines if "Linear.forward" in node.name] == [None]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_log_of_a_scripted_model(tmp_path):
    tfprof.write_op_log(nn.Sequential(torch.jit._script.script(nn.ReLU())), tmp_path)
    assert len(tfprof.OpLogProto.from_json((tmp_path / "tfprof_log").read_text()).log_entries) == 2
