"""timm:NAME, torchvision:NAME and hf:REPO. The hub here is a loopback server with tiny, real checkpoints."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers as hf
from commands import QUICK
from zoo_models import OFFLINE

from benchsuite import Options, load_model_by_name
from benchsuite.errors import BenchsuiteError
from benchsuite.zoo import registry
from benchsuite.zoo.loading import pins
from benchsuite.zoo.named import hf as named

pytestmark = pytest.mark.slow

COMMIT = "0123456789" * 4
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = TINY | {"vocab_size": 50, "max_position_embeddings": 24}


class Hub(BaseHTTPRequestHandler):
    """Like the real hub, it identifies a weights file by its SHA-256 and a small file by its git id."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repo, _, rest = self.path[1:].partition("/resolve/")
        file = self.server.folder / repo / rest.partition("/")[2]
        if not file.is_file():
            return self.send_error(404 if file.parent.is_dir() else 401)
        content = file.read_bytes()
        blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content))
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", (blob if file.suffix == ".json" else hashlib.sha256(content)).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tmp_path / "hub", []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("BENCHSUITE_MIRROR", "http://127.0.0.1:9")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def publish(hub, network, shard_size="1GB", **settings):
    folder = hub.folder / "us" / "tiny"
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
    assert not any("theirs.py" in request for request in hub.requests)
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
    assert all(request.endswith("config.json") for request in hub.requests)


def test_a_repository_that_lacks_something(hub):
    folder = publish(hub, hf.BertModel(hf.BertConfig(**TEXT)), shard_size="4kB")
    for lost, message in [
        (next(folder.glob("*.safetensors")), "is missing some of the files"),
        (folder / "model.safetensors.index.json", "no us/tiny with a model.safetensors"),
        (folder / "config.json", "no us/tiny with a config.json"),
        (folder, "does not exist, or needs a token"),
    ]:
        shutil.rmtree(lost) if lost.is_dir() else lost.unlink()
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
def test_timm_s_weights_from_the_real_hub(shell, photographs, monkeypatch):
    name = "timm:resnet18.a1_in1k"
    shell("install", name, BENCHSUITE_MIRROR="http://127.0.0.1:9")
    monkeypatch.setenv("BENCHSUITE_HOME", shell.env["BENCHSUITE_HOME"])
    assert registry.needs_of(name).weights.name.startswith("timm/resnet18.a1_in1k@")
    model = load_model_by_name(name)("eval", "cpu", 1, Options(data=str(photographs / "chelsea.png")))
    assert 281 <= model.invoke()[0].argmax() <= 285  # ImageNet's cats.
