"""`--data PATH` and `--weights PATH`, with files as people have them."""

import numpy as np
import pytest
import soundfile
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

from benchsuite import Options, load_model_by_name
from benchsuite.errors import BenchsuiteError, UsageError
from benchsuite.zoo.inputs.audio import read_audio
from benchsuite.zoo.inputs.images import read_image
from benchsuite.zoo.inputs.text import read_text
from benchsuite.zoo.loading import sources


def build(name, batch_size=1, **options):
    return load_model_by_name(name)("eval", "cpu", batch_size, Options(**{"weights": "random"} | options))


def test_a_folder_of_mixed_images_and_stray_files(tmp_path, photographs):
    cat = Image.open(photographs / "chelsea.png")
    (tmp_path / "n02102040").mkdir()
    cat.save(tmp_path / "n02102040" / "IMG 1.JPG")
    cat.convert("L").save(tmp_path / "grey.PNG")
    cat.convert("RGBA").resize((9, 40)).save(tmp_path / "tiny.webp")
    cat.convert("CMYK").save(tmp_path / "print.jpeg")
    cat.convert("P").save(tmp_path / "palette.gif")
    for stray in ("._IMG 1.JPG", ".DS_Store", "Thumbs.db", "notes.txt", "broken.jpg"):
        (tmp_path / stray).write_bytes(b"\0\5\x16\7")
    model = build("resnet18", 7, data=str(tmp_path))
    (images,) = model.example_inputs
    assert images.shape == (7, 3, 224, 224)
    assert len(images.flatten(1).unique(dim=0)) == 5
    assert 217 in model.target
    assert "1 unreadable" in model.warnings[0]
    assert "broken.jpg" in model.warnings[0]
    assert "5 sample(s), repeated" in model.warnings[1]


def test_a_rotated_or_16_bit_image_reads_like_the_plain_one(tmp_path, photographs):
    grey = Image.open(photographs / "chelsea.png").convert("L")
    grey.save(tmp_path / "plain.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.rotate(90, expand=True).save(tmp_path / "phone.png", exif=exif)
    Image.fromarray(np.asarray(grey, dtype=np.uint16) * 257).save(tmp_path / "deep.png")
    for name in ("phone.png", "deep.png"):
        torch.testing.assert_close(
            read_image(tmp_path / name, 32), read_image(tmp_path / "plain.png", 32), atol=0.01, rtol=0
        )


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.WAV", 44_100, 2), ("b.flac", 8000, 1), ("c.aiff", 48_000, 6)]
)
def test_audio_at_any_rate_is_the_same_tone(name, rate, channels, tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / name, np.stack([tone(rate)] * channels, axis=1), rate)
    waveform = read_audio(sources.find(tmp_path, "audio")[0], seconds=2)
    assert len(waveform) == 32_000
    assert np.abs(waveform[100:15_900].numpy() - tone(16_000)[100:15_900]).max() < 0.01
    assert not waveform[16_000:].any()


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbfcaf\xc3\xa9 au\r\nlait\r\n", b"\n\n caf\xc3\xa9\xc2\xa0au\tlait\r"])
def test_text_as_editors_save_it(saved, tmp_path):
    (tmp_path / "text").write_bytes(saved)
    assert read_text(tmp_path / "text", 100) == "café au lait"


def test_shapes_do_not_depend_on_the_text(tmp_path):
    (tmp_path / "short.txt").write_text("The cat sat. The end.")
    short, synthetic = build("word_lstm", 2, data=str(tmp_path / "short.txt")), build("word_lstm", 2, data="synthetic")
    (words,) = short.example_inputs
    assert words.shape == synthetic.example_inputs[0].shape
    assert words[0, 0] == words[0, 4] != words[0, 1]
    assert torch.equal(words[:, 1:], short.target[:, :-1])


@pytest.mark.parametrize(
    ("model", "name", "content", "message"),
    [
        ("word_lstm", "a.txt", "café".encode("utf-16"), "not UTF-8"),
        ("word_lstm", "a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("word_lstm", "a.txt", b" \n", "contains no text"),
        ("resnet18", "a.txt", b"words", "no images found"),
        ("resnet18", "a.png", b"words", "none of the files"),
        ("conformer", "a.wav", b"", "none of the files"),
    ],
)
def test_unusable_data_is_named(model, name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        build(model, data=str(tmp_path))


def test_the_search_stops_in_a_folder_that_links_to_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_NAMES", 50)
    for name in "ab":
        (tmp_path / name).symlink_to(tmp_path)
    with pytest.raises(UsageError, match="among the first 50 names"):
        sources.find(tmp_path, "images")


def test_weights_as_people_save_them(tmp_path):
    state = torchvision.models.resnet18().state_dict()
    save_file(state, tmp_path / "model.safetensors")
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in state.items()}}, tmp_path / "a.pt")
    for path in (tmp_path, tmp_path / "a.pt"):
        assert torch.equal(build("resnet18", weights=str(path), data="synthetic").module.fc.weight, state["fc.weight"])


@pytest.mark.parametrize(
    ("model", "saved", "message"),
    [
        ("resnet18", lambda: {"fc.bias": torch.ones(1000)}, "missing, such as bn1"),
        ("resnet18", lambda: torchvision.models.resnet18(num_classes=3).state_dict(), "size mismatch"),
        ("resnet18", lambda: torch.nn.Linear(1, 1), "missing.*The file has weight, bias"),
        ("hf_T5", lambda: {"x": torch.ones(1)}, "missing"),
    ],
)
def test_weights_that_do_not_fit_are_refused(model, saved, message, tmp_path):
    torch.save(saved(), tmp_path / "a.pt")
    with pytest.raises(UsageError, match=message):
        build(model, weights=str(tmp_path / "a.pt"), data="synthetic")


def test_what_is_not_installed_is_replaced_only_under_auto(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHSUITE_HOME", str(tmp_path))
    model = build("resnet18", weights="auto")
    assert (model.weights.kind, model.data.kind) == ("random", "synthetic")
    for options in ({"weights": "pretrained"}, {"data": "standard"}):
        with pytest.raises(BenchsuiteError, match="benchsuite install resnet18"):
            build("resnet18", **options)
