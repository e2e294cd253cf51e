"""Reads an image of any mode and depth as 8-bit RGB. Pillow's own conversion clips deeper values at 255."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

# TIFF's codes.
SIGNED, WHITE_IS_ZERO = (2,), 0
# Resampling takes floats a little outside their range, by up to this share of it.
OVERSHOOT = 0.1
# Fractions that stay under this share of a range are more likely light or depth, which have no white.
DARKEST = 1 / 16


def read_rgb(path: Path) -> Image.Image:
    """The first frame, after EXIF rotation."""
    with Image.open(path) as opened:
        tags = dict(getattr(opened, "tag_v2", {}))
        is_16_bit = opened.mode.startswith("I;16") or (opened.mode == "I" and opened.format in ("PPM", "PNG"))
        image = ImageOps.exif_transpose(opened)
    is_signed = tags.get(SAMPLEFORMAT) == SIGNED
    if not (is_16_bit or is_signed or image.mode in ("I", "F")):
        return _without_alpha(image)
    levels = np.asarray(image)
    bits = tags.get(BITSPERSAMPLE, (16 if is_16_bit else 32,))[0]
    if tags and image.mode != "F" and bits in (8, 32):  # Pillow ignores whether these have a sign.
        levels = levels.view(f"{'i' if is_signed else 'u'}{bits // 8}")
    white = _usual_white(levels) if bits == 32 else 2 ** (bits - is_signed) - 1
    if levels.min() < -OVERSHOOT * white * (image.mode == "F"):
        raise ValueError(f"it has negative values, down to {levels.min():g}. Save it with 8 or 16 unsigned bits")
    grey = np.clip(levels / white, 0, 1)
    if tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        grey = 1 - grey
    return Image.fromarray(np.rint(255 * grey).astype(np.uint8)).convert("RGB")


def _usual_white(levels: NDArray[Any]) -> int:
    """A 32-bit file does not say which value is white. This is the smallest usual one that has room for its values."""
    if not np.isfinite(levels).all():
        raise ValueError("it has values that are NaN or infinite")
    highest = levels.max()
    if levels.dtype.kind != "f":
        return next(white for white in (255, 65535, np.iinfo(levels.dtype).max) if highest <= white)
    white = next((white for white in (1, 255, 65535) if highest <= (1 + OVERSHOOT) * white), None)
    if white is None or (white > 1 and highest < DARKEST * white and (levels % 1).any()):
        raise ValueError(f"its floats go up to {highest:g}, so the value of white is not known. Scale them to 0 to 1")
    return white


def _without_alpha(image: Image.Image) -> Image.Image:
    """Drops the alpha channel, as torchvision does, unless the picture is only in that channel."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    colours = image.convert("RGB")
    if colours.getcolors(1) is None:
        return colours
    is_dark = np.asarray(colours)[0, 0].mean() < 128
    return Image.composite(colours, Image.new("RGB", image.size, "white" if is_dark else "black"), image)
