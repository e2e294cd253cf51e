"""Real weights on real inputs, through the product's own data path."""

from itertools import groupby
from pathlib import Path

import pytest
import torch

from benchsuite import Options, load_model_by_name

pytestmark = pytest.mark.hub

IMAGENET_CATS = range(281, 286)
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
