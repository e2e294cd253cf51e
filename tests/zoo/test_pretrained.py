"""Real weights on real inputs, through the product's own data path."""

from itertools import groupby
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoConfig
from zoo_models import small_class

from benchsuite import Options, load_model_by_name
from benchsuite.zoo import registry
from benchsuite.zoo.assets import HUB

pytestmark = pytest.mark.hub

IMAGENET_CATS, COCO_CAT = range(281, 286), 17
WAV2VEC2_CHARACTERS = "_???|ETAONIHSRDLUMWCFGYPBVK'XJQZ"
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox/sense_and_sensibility_01_austen_64kb-0880.wav")
PROSE = (
    "The river rises in the hills to the north of the town and flows south for about forty miles before it reaches "
    "the sea. In the nineteenth century it was used to carry coal and timber, and several of the old bridges are still "
    "standing today. Most of the land along its banks is now used for farming, although there are also a few villages."
)


@pytest.mark.parametrize("name", ["resnet50", "resnet18", "timm_vision_transformer", "timm_efficientnet"])
def test_classifiers_recognise_the_cat(name, installed, photographs):
    installed(name)
    model = load_model_by_name(name)("eval", "cpu", 1, Options(data=str(photographs / "chelsea.png")))
    assert (model.weights.kind, model.data.kind) == ("pretrained", "custom")
    assert model.invoke()[0].argmax().item() in IMAGENET_CATS


@pytest.mark.skipif(not SPEECH.exists(), reason="needs Debian's pocketsphinx-testdata")
def test_wav2vec2_transcribes_speech(installed):
    installed("wav2vec2")
    (logits,) = load_model_by_name("wav2vec2")("eval", "cpu", 1, Options(data=str(SPEECH))).invoke()
    text = "".join(WAV2VEC2_CHARACTERS[code] for code, _ in groupby(logits[0].argmax(dim=1).tolist()) if code)
    assert text.replace("|", " ").strip() == "HE WAS NOT AN ILL DISPOSED YOUNG MAN"


@pytest.mark.parametrize("name", ["hf_Bert", "hf_GPT2", "hf_T5"])
def test_language_models_know_english(name, installed, tmp_path):
    installed(name)
    (tmp_path / "prose.txt").write_text(PROSE)
    short = type("Model", (load_model_by_name(name),), {"eval_length": 30 if name == "hf_T5" else 60})
    model = short("eval", "cpu", 1, Options(data=str(tmp_path / "prose.txt")))
    with torch.no_grad():
        # Guessing costs over 10 nats a token.
        assert model.forward() < (7 if name == "hf_T5" else 5)
    assert model.warnings == []


def published_file(name, file):
    """From the commit that the model's weights are pinned to."""
    repo, rest = registry.needs_of(name).weights.files[0].url.removeprefix(f"{HUB}/").split("/resolve/")
    return hf_hub_download(repo, file, revision=rest.partition("/")[0])


@pytest.mark.models(that=lambda name: name.startswith("hf_") and registry.needs_of(name).weights)
def test_the_settings_written_here_compute_what_the_published_ones_do(zoo_name, installed):
    installed(zoo_name)
    ours = small_class(zoo_name)
    theirs = type("Model", (ours,), {"config": AutoConfig.from_pretrained(published_file(zoo_name, "config.json"))})
    options = Options(weights="pretrained", data="synthetic")
    model, reference = (made("eval", "cpu", 1, options) for made in (ours, theirs))
    reference.example_inputs = model.example_inputs
    outputs = []
    for each in (model, reference):
        torch.manual_seed(0)  # One of the models samples.
        outputs.append(each.invoke())
    torch.testing.assert_close(*outputs, rtol=0, atol=0)


def test_detr_finds_the_cat(installed, photographs):
    installed("hf_detr")
    small = type("Model", (load_model_by_name("hf_detr"),), {"image_side": 320})
    logits, *_ = small("eval", "cpu", 1, Options(data=str(photographs / "chelsea.png"))).invoke()
    assert logits[0].softmax(dim=-1)[:, :-1].amax(dim=0).argmax() == COCO_CAT


@pytest.mark.skipif(not SPEECH.exists(), reason="needs Debian's pocketsphinx-testdata")
def test_whisper_transcribes_speech(installed):
    name = "hf_Whisper_transcribe"
    installed(name)
    short = type("Model", (load_model_by_name(name),), {"new_tokens": 12})
    tokens, _ = short("eval", "cpu", 1, Options(data=str(SPEECH))).invoke()
    text = Tokenizer.from_file(published_file(name, "tokenizer.json")).decode(tokens[0].tolist())
    assert text.lower().replace("-", " ").strip().startswith("he was not an ill disposed young man")


@pytest.mark.models(that=lambda name: name.endswith("_generate"))
def test_the_greedy_loop_gives_the_library_s_tokens(zoo_name, installed, tmp_path):
    installed(zoo_name)
    (tmp_path / "prose.txt").write_text(PROSE)
    short = type("Model", (load_model_by_name(zoo_name),), {"eval_length": 30, "new_tokens": 8})
    model = short("eval", "cpu", 2, Options(data=str(tmp_path / "prose.txt")))
    tokens, _ = model.invoke()
    settings = {"max_new_tokens": 8, "eos_token_id": None, "decoder_start_token_id": 0, "use_cache": True}
    expected = model.module.network.generate(model.example_inputs[-1], do_sample=False, **settings)
    assert tokens.tolist() == expected[:, -8:].tolist()
    assert len(tokens.unique()) > 4
    model.module.uses_static_cache = True  # As under CUDA graphs. The second step uses the cache again.
    assert [model.invoke()[0].tolist() for _ in range(2)] == [tokens.tolist()] * 2
