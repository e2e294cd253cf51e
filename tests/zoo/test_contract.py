"""What every model of the zoo must do."""

import gc
import time
from zlib import crc32

import pytest
import torch
from fake_clock import FakeClock
from layers import profiled
from zoo_models import OFFLINE, SPREAD, small

import benchsuite
from benchsuite import Options, load_model_by_name
from benchsuite.zoo import registry

# Transforms, distances and solvers have no FLOPs by the profile's definition.
UNCOUNTED = {
    "hdemucs": {"aten::_fft_c2c", "aten::_fft_c2r", "aten::_fft_r2c"},
    "hf_detr": {"aten::_cdist_forward"},
    "hf_Qwen3_5_4_layers": {"aten::linalg_solve_triangular"},
}


class ThreadClock(FakeClock):
    """Counts only the time in which this thread computes, so other work on the machine does not move it."""

    perf_counter_ns = staticmethod(time.thread_time_ns)


@pytest.fixture(autouse=True)
def on_the_thread_s_clock(request):
    gc.disable()  # A collection's pause would count for whichever layer it hits.
    with ThreadClock().installed():
        yield
    gc.enable()
    if request.config.getoption("whole_zoo"):  # Two of the large models do not fit in memory together.
        gc.collect()


def checksums(parameters):
    return [crc32(parameter.detach().contiguous().numpy()) for parameter in parameters]


@pytest.mark.parametrize("test", ["eval", "train"])
def test_builds_steps_and_is_wholly_attributed(zoo_name, test):
    about = registry.metadata_of(zoo_name)
    if test not in about.tests:
        assert "Eval only" in about.description
        with pytest.raises(NotImplementedError, match="has no train test"):
            small(zoo_name, test)
        return
    model = small(zoo_name, test)
    module, _ = model.get_module()
    assert module.training == (test == "train")
    learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
    before = checksums(learning)
    outputs = model.invoke()
    changed = [old != new for old, new in zip(before, checksums(learning), strict=True)]
    if test == "eval":
        assert outputs
        assert all(output.numel() and output.isfinite().all() and not output.requires_grad for output in outputs)
        assert not any(changed)
    else:
        assert model.last_loss.isfinite()
        assert [name for name, p in module.named_parameters() if p.requires_grad and p.grad is None] == []
        assert all(parameter.grad.sum().isfinite() for parameter in learning)
        assert sum(changed) > len(changed) / 2

    profile = profiled(module, model.invoke)
    assert (profile[""]["calls"], profile[""]["params"]) == (1, about.parameters or 0)
    assert set(profile["uncounted"]) <= UNCOUNTED.get(zoo_name, set())
    assert profile["unattributed_ms"] < 0.05 * profile["step_ms"]


def test_a_train_step_is_one_of_each_in_order():
    model, events = small("resnet18", "train"), []
    zero_grad = model.optimizer.zero_grad
    model.optimizer.zero_grad = lambda: (events.append("zero"), zero_grad())
    model.module.register_forward_hook(lambda *_: events.append("forward"))
    model.module.fc.weight.register_hook(lambda _: events.append("backward"))
    model.optimizer.register_step_post_hook(lambda *_: events.append("step"))
    model.invoke(), model.invoke()
    assert events == ["zero", "forward", "backward", "step"] * 2


@pytest.mark.parametrize("name", ["resnet18", "timm_efficientnet"])
def test_the_loss_neither_explodes_nor_vanishes(name):
    model = small(name, "train")
    model.example_inputs = (model.example_inputs[0][:, :, :64, :64],)
    losses = []
    for _ in range(30):
        model.invoke()
        losses.append(model.last_loss.item())
    assert 0.1 < sum(losses[-10:]) / 10 < 1.05 * sum(losses[:10]) / 10


def test_the_seed_fixes_weights_and_batch_and_leaves_the_caller_s_alone():
    state = torch.get_rng_state()
    first, again, other = (small("resnet18", "eval", seed=seed).invoke()[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_torchbench_s_interface():
    resnet18 = load_model_by_name("resnet18")
    assert (resnet18.DEFAULT_TRAIN_BSIZE, resnet18.DEFAULT_EVAL_BSIZE) == (16, 8)
    model = resnet18("eval", "cpu", options=Options(**OFFLINE))
    module, inputs = model.get_module()
    assert module(*inputs).shape == (model.batch_size, 1000) == (4, 1000)


@pytest.mark.parametrize(
    ("precision", "weights", "outputs"),
    [
        ("bf16", torch.bfloat16, torch.bfloat16),
        ("fp16", torch.float16, torch.float16),
        ("amp", torch.float32, torch.bfloat16),
        ("amp_fp16", torch.float32, torch.float16),
    ],
)
def test_precisions(precision, weights, outputs, tmp_path):
    from benchsuite.zoo.user import load_user_model

    (tmp_path / "net.py").write_text("import torch\nmake = lambda n: (torch.nn.Linear(4, 4), torch.ones(n, 4))")
    model = load_user_model(tmp_path / "net.py", "make")("train", "cpu", 2, Options(precision=precision))
    model.invoke(), model.invoke()
    assert (model.module.weight.dtype, model.eval()[0].dtype) == (weights, outputs)
    assert model.last_loss.isfinite()


def test_channels_last():
    model = small("resnet18", "eval", channels_last=True)
    for tensor in (model.example_inputs[0], model.module.conv1.weight):
        assert tensor.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [
        ("resnet18", {"precision": "tf32"}, "CUDA"),
        ("word_lstm", {"channels_last": True}, "2-D"),
        ("resnet50_int8", {"compile": True}, "quantised tensors"),
    ],
)
def test_an_unsupported_setting(name, options, why):
    with pytest.raises(NotImplementedError, match=why):
        small(name, "eval", **options)


@pytest.mark.models(
    that=lambda name: name in SPREAD and name not in ("vision_fasterrcnn", "hf_dinov2"),
    usually=("resnet18", "hf_MiniLM", "hf_T5_generate", "word_lstm", "dcgan"),
)
def test_the_further_passes_see_all_of_a_real_step(zoo_name):
    model = small(zoo_name, registry.metadata_of(zoo_name).tests[-1])
    profile = benchsuite.profile(model.module, model.invoke, 1, stacks=True, flow=True, call_graph=True)
    by_layer, by_line = (profile.query(view, within=".*").rows for view in ("type", "line"))
    assert sum(row["flops"] or 0 for row in by_line) == sum(row["flops"] for row in by_layer) > 0
    assert any("(input)" in row["inputs"] for row in profile.query("flow").rows)
    assert (profile.advise().unchecked, "invoke" in str(profile.call_graph())) == ({}, True)
