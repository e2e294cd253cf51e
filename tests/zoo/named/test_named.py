"""timm:NAME, torchvision:NAME and hf:REPO. The hub here is a loopback server with tiny, real checkpoints."""

import json

import pytest
import torch
import transformers as hf
from commands import QUICK
from zoo.loopback import COMMIT
from zoo_models import OFFLINE

from benchsuite import Options, load_model_by_name
from benchsuite.errors import BenchsuiteError
from benchsuite.zoo import registry
from benchsuite.zoo.loading import pins
from benchsuite.zoo.named import hf as named

pytestmark = pytest.mark.slow

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = TINY | {"vocab_size": 50, "max_position_embeddings": 24}


class Folder:
    """A hub's files, read from a folder for each repository."""

    def __init__(self, root):
        self.root = root

    def get(self, path):
        file = self.root / path[1:].replace(f"/resolve/{COMMIT}", "")
        return file.read_bytes() if file.is_file() else None


@pytest.fixture
def hub(hub, nowhere, tmp_path, monkeypatch):
    hub.files = Folder(tmp_path / "hub")
    monkeypatch.setenv("BENCHSUITE_MIRROR", nowhere)
    return hub


def publish(hub, network, shard_size="1GB", **settings):
    folder = hub.files.root / "us" / "tiny"
    network.save_pretrained(folder, max_shard_size=shard_size)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def installed_here(cli):
    """Looks the model up in this process, which has imported its libraries already."""
    pins.write("hf:us/tiny", named.look_up("us/tiny"))
    cli("install", "hf:us/tiny")
    return load_model_by_name("hf:us/tiny")


def test_a_repository_is_pinned_once_and_runs_offline_without_its_own_code(shell, hub):
    code = {"auto_map": {"AutoModel": "theirs.Net"}, "attn_implementation": "us/kernels"}
    folder = publish(hub, hf.BertForMaskedLM(hf.BertConfig(**TEXT)), shard_size="4kB", **code)
    (folder / "theirs.py").write_text(f"open({str(shell.folder / 'ran')!r}, 'w')")
    assert "Run `benchsuite install hf:us/tiny` first" in shell("run", "hf:us/tiny", expect=1).stderr
    shell("install", "hf:us/tiny")
    assert not any("theirs.py" in request.path for request in hub.requests)
    hub.requests.clear()
    shell("install", "hf:us/tiny")
    shell("run", "hf:us/tiny", "-t", "train", *QUICK)
    (result,) = shell.results()
    assert (result["weights"], result["weights_source"]) == ("pretrained", f"us/tiny@{COMMIT[:8]}")
    assert result["timing"]["throughput"] == pytest.approx(24 * result["timing"]["samples_per_s"])
    assert (hub.requests, (shell.folder / "ran").exists()) == ([], False)


@pytest.mark.parametrize(
    ("architecture", "settings", "unit"),
    [
        (hf.LlamaForCausalLM, TEXT, "tokens"),
        (hf.BertForSequenceClassification, TEXT, "tokens"),
        (hf.T5ForConditionalGeneration, {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 50}, "tokens"),
        (hf.ViTForImageClassification, TINY | {"image_size": 32}, "images"),
        (hf.Wav2Vec2ForCTC, TINY | {"conv_dim": [4] * 7, "layerdrop": 1.0}, "audio seconds"),
    ],
)
def test_each_kind_of_repository_loads_and_trains_all_its_layers(cli, hub, architecture, settings, unit):
    network = architecture(architecture.config_class(**settings))
    publish(hub, network.bfloat16(), shard_size="4kB")
    model = installed_here(cli)("train", "cpu", 2, Options(weights="pretrained"))
    torch.testing.assert_close(model.module.state_dict(), network.float().state_dict())
    model.invoke()
    assert (model.unit, bool(model.last_loss.isfinite())) == (unit, True)
    assert [name for name, parameter in model.module.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["TheirNet"]}, "never runs a repository's own code"),
        ({"architectures": ["pipeline"]}, "never runs a repository's own code"),
        ({"model_type": "theirs", "auto_map": {"AutoModel": "theirs.BertModel"}}, "never runs a repository's own code"),
        ({"architectures": None}, "names no architecture"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"architectures": ["CLIPModel"]}, "No inputs are known"),
    ],
)
def test_a_repository_is_refused_before_its_weights_are_asked_for(hub, settings, message):
    publish(hub, hf.BertModel(hf.BertConfig(**TEXT)), **settings)
    with pytest.raises(BenchsuiteError, match=message):
        named.look_up("us/tiny")
    assert {request.path for request in hub.requests} == {"/", f"/us/tiny/resolve/{COMMIT}/config.json"}


def test_a_repository_that_lacks_something(hub):
    folder = publish(hub, hf.BertModel(hf.BertConfig(**TEXT)), shard_size="4kB")
    for lost, message in [
        (next(folder.glob("*.safetensors")), "is missing some of the files"),
        (folder / "model.safetensors.index.json", "no us/tiny with a model.safetensors"),
        (folder / "config.json", "no us/tiny with a config.json"),
    ]:
        lost.unlink()
        with pytest.raises(BenchsuiteError, match=message):
            named.look_up("us/tiny")


def test_a_damaged_pin_says_what_to_do(cli, hub):
    publish(hub, hf.BertModel(hf.BertConfig(**TEXT)))
    installed_here(cli)
    pins.path_of("hf:us/tiny").write_text("{")
    assert "Delete it, and run" in cli("run", "hf:us/tiny", expect=1)


@pytest.mark.parametrize(
    ("name", "side"), [("timm:test_resnet", 160), ("torchvision:googlenet", 224), ("torchvision:squeezenet1_0", 224)]
)
def test_a_library_s_classifier_trains_without_an_install(name, side):
    model = load_model_by_name(name)("train", "cpu", options=Options(**OFFLINE))
    model.invoke()
    assert (model.name, model.example_inputs[0].shape) == (name, (2, 3, side, side))
    assert all(parameter.grad is not None for parameter in model.module.parameters())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm:resnet-50", "Did you mean resnet50"),
        ("torchvision:resnet-50", "Did you mean resnet50"),
        ("torchvision:raft_small", "write FILE.py:FUNCTION"),
    ],
)
def test_a_name_that_the_library_lacks(name, message):
    with pytest.raises(BenchsuiteError, match=message):
        load_model_by_name(name)


@pytest.mark.parametrize("name", ["timm:hf-hub:us/net", "hf:../up", "hf:a/b/c", "hf:", "torchvision:$(id)", "hf:a/.."])
def test_an_invalid_name(cli, name):
    assert "is not a valid model name" in cli("install", name, expect=2)
    assert "is not a valid model name" in cli("run", name, expect=2)


@pytest.mark.hub
def test_timm_s_weights_from_the_real_hub(shell, photographs, nowhere, monkeypatch):
    name = "timm:resnet18.a1_in1k"
    shell("install", name, BENCHSUITE_MIRROR=nowhere)
    monkeypatch.setenv("BENCHSUITE_HOME", shell.env["BENCHSUITE_HOME"])
    assert registry.needs_of(name).weights.name.startswith("timm/resnet18.a1_in1k@")
    model = load_model_by_name(name)("eval", "cpu", 1, Options(data=str(photographs / "chelsea.png")))
    assert 281 <= model.invoke()[0].argmax() <= 285  # ImageNet's cats.
