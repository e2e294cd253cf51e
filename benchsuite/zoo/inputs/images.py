"""Makes batches of images, and defines the base class of torchvision's and timm's classifiers."""

from pathlib import Path
from typing import ClassVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchvision.transforms import functional as transforms

from benchsuite.zoo.inputs.pixels import read_rgb
from benchsuite.zoo.loading.files import draw
from benchsuite.zoo.model import Inputs, Model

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
