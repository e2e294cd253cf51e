"""Images of every mode and depth."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchsuite.zoo.inputs.images import read_image, read_rgb

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
SHARES = GREY / 255


def assert_shows(path, expected=GREY, tolerance=1):
    np.testing.assert_allclose(np.asarray(read_rgb(path), int), np.dstack([expected] * 3), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *[(name, "uint16", 65535) for name in ("a.pgm", "a.png", "a.tif", "a.jp2")],
        ("a.tif", ">u2", 65535),
        *[(name, "float32", white) for name in ("a.tif", "a.pfm") for white in (1, 255, 65535)],
        *[("a.tif", "int32", white) for white in (255, 65535, 2**31 - 1)],
    ],
)
def test_a_deep_image_reads_like_the_plain_one(name, dtype, white, tmp_path):
    Image.fromarray((white * SHARES).astype(dtype)).save(tmp_path / name)
    Image.fromarray(GREY).save(tmp_path / "plain.png")
    assert_shows(tmp_path / name)
    assert (read_image(tmp_path / name, 8) - read_image(tmp_path / "plain.png", 8)).abs().max() < 0.01


@given(white=st.integers(255, 65535))
def test_a_pgm_names_its_own_white(white, tmp_path):
    levels = np.rint(white * SHARES).astype(">u2" if white > 255 else "u1")
    (tmp_path / "a.pgm").write_bytes(b"P5 16 16 %d\n%s" % (white, levels.tobytes()))
    assert_shows(tmp_path / "a.pgm")


def write_tiff(path, data, bits, sample_format=1, photometric=1):
    """Pillow reads more kinds of TIFF than it writes."""
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 16, 279: len(data), 339: sample_format}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + table + bytes(4)
    )
    return path


def packed(white, dtype):
    return np.rint(white * SHARES).astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("data", "settings", "expected"),
    [
        (bytes.fromhex("".join(f"{round(4095 * share):03x}" for share in SHARES.flat)), (12,), GREY),
        (packed(2**32 - 1, "<u4"), (32,), GREY),
        (packed(32767, "<i2"), (16, 2), GREY),
        (packed(127, "i1"), (8, 2), GREY),
        (packed(65535, "<u2"), (16, 1, 0), 255 - GREY),
        (packed(255, "u1"), (8, 1, 0), 255 - GREY),
    ],
    ids=["12 bits", "32 bits", "signed 16 bits", "signed 8 bits", "16 bits from white", "8 bits from white"],
)
def test_a_tiff_s_tags_say_what_white_is(data, settings, expected, tmp_path):
    assert_shows(write_tiff(tmp_path / "a.tif", data, *settings), expected)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "LAB"])
def test_each_mode_of_8_bits(mode, tmp_path):
    Image.fromarray(GREY).convert("RGB" if mode == "LAB" else "L").convert(mode).save(tmp_path / "a.tif")
    assert_shows(tmp_path / "a.tif", tolerance=3)


def test_one_bit_and_a_drawing_in_the_alpha_channel(tmp_path):
    Image.fromarray(GREY > 99).save(tmp_path / "a.pbm")
    assert_shows(tmp_path / "a.pbm", 255 * (GREY > 99))
    for ink, alpha in ((0, 255 - GREY), (255, GREY)):
        Image.fromarray(np.dstack([np.full_like(GREY, ink), alpha])).save(tmp_path / "a.png")
        assert_shows(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("levels", "cause"),
    [
        (2 * SHARES - 1, "negative values, down to -1"),
        (GREY.astype(np.int32) - 5, "negative values, down to -5"),
        (4 * SHARES, "go up to 4"),
        (1e9 * SHARES, "white is not known"),
        (np.where(GREY, SHARES, np.nan), "NaN"),
    ],
)
def test_values_that_are_no_picture_are_refused(levels, cause, tmp_path):
    Image.fromarray(levels).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=cause):
        read_rgb(tmp_path / "a.tif")
