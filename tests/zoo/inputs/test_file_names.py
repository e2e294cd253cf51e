"""`--data` with names that are not UTF-8, and with names that are not files."""

import os

import numpy as np
import pytest
import soundfile
from PIL import Image

from benchsuite.errors import UsageError
from benchsuite.zoo.inputs.audio import read_audio
from benchsuite.zoo.inputs.images import read_image
from benchsuite.zoo.inputs.text import read_text
from benchsuite.zoo.loading.sources import draw, find

# In the order of their bytes. As Python's text, the second would be the last.
NAMES = [os.fsdecode(name) for name in (b"cafe", b"caf\xe9", "caf\ud55c".encode())]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / NAMES[1]
    folder.mkdir()
    for index, name in enumerate(NAMES):
        Image.new("L", (8, 8), 100 * index).save(folder / f"{name}.jpg")
        soundfile.write(os.fsencode(folder / f"{name}.wav"), np.full(16_000, index / 4), 16_000)
        (folder / f"{name}.txt").write_text(str(index))
    return folder


def test_latin_1_names_are_read_in_the_order_of_their_bytes(folder):
    assert [round(255 * read_image(file, 4).mean().item()) for file in find(folder, "images")] == [0, 100, 200]
    assert [read_audio(file, 1)[8000].item() for file in find(folder, "audio")] == [0, 0.25, 0.5]
    assert read_text(folder, 100) == "0 1 2"


def test_pipes_and_broken_links_are_skipped(folder):
    for suffix in (".jpg", ".txt"):
        os.mkfifo(folder / f"pipe{suffix}")
        (folder / f"link{suffix}").symlink_to("nowhere")
    warnings = []
    drawn = draw(folder, "images", 5, lambda file: read_image(file, 4), 0, warnings)
    assert {file.stem for file, _ in drawn} == set(NAMES)
    assert "Skipped 2 unreadable" in warnings[0]
    assert read_text(folder, 100) == "0 1 2"


def test_a_recording_with_nan_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(100, np.nan), 16_000, "FLOAT")
    with pytest.raises(UsageError, match="NaN or infinite"):
        draw(tmp_path, "audio", 1, lambda file: read_audio(file, 1), 0, [])
