"""Reads images of any mode and depth, makes batches of them, and has the base class of the classifiers."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.transforms import functional as transforms

from benchsuite.zoo.loading.sources import draw
from benchsuite.zoo.model import Inputs, Model

# TIFF's codes.
SIGNED, WHITE_IS_ZERO = (2,), 0
# Resampling takes floats a little outside their range, by up to this share of it.
OVERSHOOT = 0.1
# Fractions that stay under this share of a range are more likely light or depth, which have no white.
DARKEST = 1 / 16
CLASSES = 1000
# The share of the shorter side that the central crop keeps.
CROP = 0.875
IMAGENETTE_CLASSES = {
    "n01440764": 0,
    "n02102040": 217,
    "n02979186": 482,
    "n03000684": 491,
    "n03028079": 497,
    "n03394916": 566,
    "n03417042": 569,
    "n03425413": 571,
    "n03445777": 574,
    "n03888257": 701,
}


def read_rgb(path: Path) -> Image.Image:
    """Read the first frame as 8-bit RGB, after EXIF rotation. Pillow's own conversion clips deeper values at 255."""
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


def read_image(path: Path, side: int) -> Tensor:
    """The centre crop of an image after EXIF rotation, as 3 × side × side RGB values from 0 to 1."""
    image = read_rgb(path)
    kept = CROP * min(image.size)
    left, top = (image.width - kept) / 2, (image.height - kept) / 2
    centre = image.resize((side, side), Image.Resampling.BICUBIC, (left, top, left + kept, top + kept))
    tensor: Tensor = transforms.to_tensor(centre)
    return tensor


class ImageModel(Model):
    unit = "images"
    image_side: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def images(self) -> Tensor:
        """A normalised batch. Synthetic images are noise of zero mean and unit variance."""
        return self._images_and_files()[0]

    def _images_and_files(self) -> tuple[Tensor, list[Path]]:
        if self.data.path is None:
            return torch.randn(self.batch_size, 3, self.image_side, self.image_side), []
        drawn = draw(self.data.path, "images", self.batch_size, self._read, self.options.seed, self.warnings)
        images = transforms.normalize(torch.stack([image for _, image in drawn]), self.mean, self.std)
        return images, [file for file, _ in drawn]

    def _read(self, path: Path) -> Tensor:
        return read_image(path, self.image_side)


class ImageClassifier(ImageModel):
    architecture: ClassVar[str]
    classes: int = CLASSES

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """Images in Imagenette's folders get their ImageNet labels. Other images get random labels."""
        labels = torch.randint(self.classes, (self.batch_size,))
        images, files = self._images_and_files()
        for index, file in enumerate(files if self.classes == CLASSES else []):
            labels[index] = IMAGENETTE_CLASSES.get(file.parent.name, labels[index])
        return (images,), labels

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)
