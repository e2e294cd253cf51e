"""Real runtimes and real quantisers, in this process."""

import subprocess
import sys
import tomllib
from functools import partial

import pytest
import torch
from commands import ROOT
from fake_clock import FakeClock, spend
from torch import nn
from torchvision.models.resnet import BasicBlock

from benchsuite.errors import BenchsuiteError
from benchsuite.profiler.exported import ExportedProfiler
from benchsuite.results.soundness import damage_in
from benchsuite.results.spec import Options
from benchsuite.zoo import accuracy, backends
from benchsuite.zoo.backends.exporting import has_vnni
from benchsuite.zoo.loading.metadata import OF_USER_MODEL
from benchsuite.zoo.model import Model

pytestmark = pytest.mark.slow
RUNTIMES = ["onnxruntime", "openvino"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.small, self.wide, self.act, self.head = (
            nn.Linear(64, 256),
            nn.Linear(256, 4096),
            nn.Softmax(-1),
            nn.Linear(4096, 32),
        )

    def forward(self, images, *, scale):
        x = self.wide(self.small(self.stem(images).flatten(2) * scale).sin())
        return {"logits": self.head(self.act(x)[:, :1].contiguous() * 100).squeeze(1)}


class Toy(Model):
    name, metadata, network = "toy", OF_USER_MODEL, Net

    def build(self):
        return self.network()

    def make_batch(self):
        return {"images": torch.randn(self.batch_size, 3, 8, 8), "scale": torch.ones(1)}, torch.zeros(
            self.batch_size
        ).long()


def options(backend, **settings):
    return Options(**({} if backend == "eager" else {"compile": True, "backend": backend}), **settings)


def quickest_step(recording):
    """The nodes of the step that other work on the machine disturbed least."""
    recording.step(), recording.step()
    assert len(recording.read()) == 2
    steps = [recording.step() or recording.read()[0] for _ in range(12)]
    return min(steps, key=lambda nodes: sum(node.ns for node in nodes))


def profile_of(model):
    eager, unread = Toy("eval", "cpu", 16), []
    nodes = quickest_step(model.module.recording(eager.module, eager.example_inputs))

    def replay():
        spend(0.01 + sum(node.ns for node in nodes) / 1e6)
        unread.append(list(nodes))

    with FakeClock().installed():
        profiler = ExportedProfiler(eager.module, eager.invoke, replay, lambda: [unread.pop() for _ in unread.copy()])
        profile = profiler.profile(5, lambda: 1.0)
        profiler.sample(3)
        assert max((times := profiler.typical()), key=lambda path: times[path][1]) == "wide"
    return profile


@pytest.mark.parametrize("backend", [*RUNTIMES, "aoti"])
def test_an_exported_model_computes_the_same_and_has_layer_rows(backend):
    model = Toy("eval", "cpu", 16, options(backend))
    torch.testing.assert_close(model.invoke(), Toy("eval", "cpu", 16).invoke(), atol=1e-4, rtol=1e-3)
    assert model.export.precisions == {"fp32": 4} and 4.7e6 < model.export.size_bytes < 9e6 and model.export.seconds > 0
    profile = profile_of(model)
    layers = {layer.path: layer for layer in profile.layers}
    assert list(layers) == [path for path, _ in Net().named_modules()] and damage_in(profile) is None
    assert sum(layer.self_ms or 0 for layer in profile.layers) + profile.outside_ms == pytest.approx(profile.step_ms)
    assert layers["wide"].forward_ms > 0.5 * profile.step_ms and layers["wide"].forward_flops == 2 * 256 * 256 * 4096
    assert layers["stem.1"].fused and layers["stem.1"].forward_ms is None


@pytest.mark.parametrize("backend", RUNTIMES)
def test_a_residual_that_is_fused_into_a_convolution_stays_in_its_block(backend):
    class Blocks(nn.Sequential):
        def forward(self, images, *, scale):
            return super().forward(images) * scale

    network = staticmethod(
        lambda: Blocks(nn.Conv2d(3, 32, 1), *(BasicBlock(32, 32) for _ in range(3)), nn.Conv2d(32, 32, 3))
    )
    kind = type("Kept", (Toy,), {"network": network})
    eager = kind("eval", "cpu", 2)
    model = kind("eval", "cpu", 2, options(backend))
    recording = model.module.recording(eager.module, eager.example_inputs)
    recording.step()
    convolutions = [node.paths for node in recording.read()[0] if "Conv" in node.name]
    blocks = [{path.partition(".")[0] for path in paths} - {""} for paths in convolutions]
    assert sorted(map(sorted, blocks)) == [[name] for name in "01122334"]
    assert {"2", "2.conv2", "2.bn2", "2.relu"} in map(set, convolutions)


@pytest.mark.parametrize("backend", RUNTIMES)
def test_a_norm_that_loses_its_name_is_not_taken_for_the_next_layer(backend):
    class Layers(nn.Sequential):
        def forward(self, images, *, scale):
            return super().forward(images * scale)

    kind = type(
        "Kept",
        (Toy,),
        {"network": staticmethod(lambda: Layers(nn.Linear(8, 512), nn.LayerNorm(512), nn.Linear(512, 512)))},
    )
    eager, model = kind("eval", "cpu", 8), kind("eval", "cpu", 8, options(backend))
    recording = model.module.recording(eager.module, eager.example_inputs)
    recording.step()
    assert {("1",), ("2",)} <= {node.paths for node in recording.read()[0]}


@pytest.mark.parametrize("backend", ["eager", *RUNTIMES])
@pytest.mark.parametrize("mode", ["int8-dynamic", "int8-weight-only", "int4-weight-only"])
def test_quantising_shrinks_the_model_and_passes_its_tolerance(backend, mode):
    if (backend, mode) == ("eager", "int4-weight-only"):
        with pytest.raises(NotImplementedError, match="needs -d cuda"):
            Toy("eval", "cpu", 16, options(backend, quantize=mode))
        return
    if (backend, mode) == ("openvino", "int8-dynamic") and not has_vnni():
        with pytest.raises(NotImplementedError, match="a CPU with VNNI"):
            Toy("eval", "cpu", 16, options(backend, quantize=mode))
        return
    made = []
    kept = type("Kept", (Toy,), {"build": lambda self: made.append(self) or Net()})
    found = accuracy.check(kept, "eval", "cpu", 16, options(backend, quantize=mode))
    assert found.passed and 0.9 < found.cosine < 1 and found.predictions == 64 and 0 < found.top1 <= 1
    assert any(name.startswith(mode[:4]) for name in made[-1].export.precisions) and made[-1].export.size_bytes < 2.2e6


class Fragile(nn.Module):
    """Its second layer has one huge weight in each row, beside which int8 rounds all others to 0."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (
            nn.Linear(64, 64),
            nn.Linear(64, 64, bias=False),
            nn.Linear(64, 64, bias=False),
        )
        self.register_buffer("mask", torch.arange(64).clamp(max=1).float())
        self.second.weight.data[:, 0] = 1000

    def forward(self, images, *, scale):
        return self.last(self.second(self.first(images.flatten(2) * scale) * self.mask).sin())


@pytest.mark.parametrize("backend", ["eager", "inductor", *RUNTIMES])
def test_a_failed_check_names_the_first_layer_that_departs(backend):
    mode = "int8-weight-only" if backend == "openvino" else "int8-dynamic"
    found = accuracy.check(
        type("Kept", (Toy,), {"network": Fragile}), "eval", "cpu", 4, options(backend, quantize=mode)
    )
    assert (found.passed, found.first_layer, found.top1) == (False, "second", None)
    assert found.summary.endswith("the first layer that departs is second")


class Unexportable(Net):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, images, *, scale):
        return self.work(images)


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize(
    ("work", "reason"), [(torch.special.zeta, "zeta"), (lambda x, _: x if x.sum() > 0 else -x, "data-dependent")]
)
def test_a_model_that_cannot_be_exported_is_unsupported_with_the_reason(backend, work, reason):
    network = staticmethod(partial(Unexportable, lambda x: work(x, x)))
    with pytest.raises(NotImplementedError, match=f"{backend} cannot export this model.*{reason}"):
        type("Kept", (Toy,), {"network": network})("eval", "cpu", 1, options(backend))


@pytest.mark.parametrize(
    ("test", "settings", "reason"),
    [
        ("train", options("onnxruntime"), "only for eval"),
        ("train", Options(quantize="int8-dynamic"), "only for eval"),
        ("eval", options("onnxruntime", precision="bf16"), "has no bf16"),
        ("eval", options("openvino", quantize="fp8-dynamic"), "no fp8"),
        ("eval", Options(quantize="fp8-dynamic"), "needs a CUDA GPU"),
        ("eval", Options(seq_len=8), "no sequence length"),
        ("eval", Options(new_tokens=8), "does not generate"),
    ],
)
def test_settings_that_cannot_run(test, settings, reason):
    with pytest.raises(NotImplementedError, match=reason):
        Toy(test, "cpu", 1, settings)


def test_quantising_that_changes_nothing_is_unsupported():
    network = staticmethod(lambda: nn.Conv2d(3, 3, 1))
    with pytest.raises(NotImplementedError, match="quantises no layer"):
        type("Kept", (Toy,), {"network": network})("eval", "cpu", 1, Options(quantize="int8-dynamic"))


def test_a_missing_library_gives_the_command_that_installs_its_extra(monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name: " ".join(packages) for name, packages in extras.items() if name != "dev"} == backends.EXTRAS
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BenchsuiteError, match="Run `pip install onnx onnxscript onnxruntime`"):
        Toy("eval", "cpu", 1, options("onnxruntime"))


NO_TELEMETRY = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo", "os.fork") and os._exit(9))
from test_exporting import Toy, options
for backend in ("onnxruntime", "openvino"):
    Toy("eval", "cpu", 1, options(backend, quantize="int8-weight-only")).invoke()
assert sys.modules["openvino_telemetry"] is None and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""


def test_no_back_end_opens_a_connection_or_writes_an_id(tmp_path):
    """The hook ends the process before any connection is made."""
    env = {"HOME": str(tmp_path), "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'tests/zoo/backends'}"}
    subprocess.run([sys.executable, "-c", NO_TELEMETRY], env=env, check=True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


class Streaming(Unexportable):
    def __init__(self):
        super().__init__(lambda x: (x + self.state, self.state.copy_(x.mean()))[0])
        self.register_buffer("state", torch.zeros(()))


@pytest.mark.parametrize("backend", RUNTIMES)
def test_a_model_that_updates_its_state_is_unsupported(backend):
    with pytest.raises(NotImplementedError, match="Each call updates its buffer state"):
        type("Kept", (Toy,), {"network": staticmethod(Streaming)})("eval", "cpu", 1, options(backend))
