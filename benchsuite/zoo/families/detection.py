"""Object detectors. The numbers of objects, proposals and detections are fixed, so the work is constant."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

COCO_CLASSES = 91
OBJECTS = 32
# The number of boxes per image that enter the final non-maximum suppression (NMS).
CANDIDATES = 1000
SAMPLED_PROPOSALS = 512


def seeded_boxes() -> Tensor:
    """Left, top, right and bottom, as shares of the image's side."""
    sizes = 0.05 + 0.35 * torch.rand(OBJECTS, 2)
    corners = (1 - sizes) * torch.rand(OBJECTS, 2)
    return torch.cat([corners, corners + sizes], dim=1)


def scale_down_residuals(module: nn.Module) -> nn.Module:
    """Frozen batch norm does not normalise, so with random weights each residual block would double the variance."""
    for name, buffer in module.named_buffers():
        if name.endswith("bn3.weight"):
            buffer.fill_(0.2)
    return module


def pyramid(stages: range, extra_blocks: nn.Module | None = None) -> nn.Module:
    """The ResNet-50 FPN backbone of the published detectors. Its batch norm, stem and first stage are frozen."""
    body = resnet50(norm_layer=lambda channels: FrozenBatchNorm2d(channels, eps=0.0))
    for frozen in (body.conv1, body.layer1):
        frozen.requires_grad_(False)
    scale_down_residuals(body)
    returned = {f"layer{stage}": str(index) for index, stage in enumerate(stages)}
    backbone: nn.Module = BackboneWithFPN(body, returned, [128 << stage for stage in stages], 256, extra_blocks)
    return backbone


class Detector(ImageModel):
    """torchvision's detectors take their targets as an input, and in training return their losses."""

    image_side = 800

    def sizes(self) -> dict[str, Any]:
        """Keeps the detector from resizing and normalising the images again."""
        return {"min_size": self.image_side, "image_mean": (0.0,) * 3, "image_std": (1.0,) * 3}

    def objects(self) -> dict[str, Tensor]:
        return {"boxes": self.image_side * seeded_boxes(), "labels": torch.randint(1, COCO_CLASSES, (OBJECTS,))}

    def make_batch(self) -> tuple[Inputs, None]:
        images = list(self.images())
        return (images, [self.objects() for _ in images]) if self.test == "train" else (images,), None

    def loss(self, output: dict[str, Tensor], target: None) -> Tensor:
        return torch.stack(list(output.values())).sum()

    def comparable(self, output: list[dict[str, Tensor]]) -> list[Tensor]:
        """Rounding can reorder boxes with almost equal scores, but the sorted scores stay the same."""
        return [detections["scores"] for detections in output]

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.module.parameters(), lr=1e-5, momentum=0.9)


class TwoStageDetector(Detector):
    def assemble(self, detector_class: Any) -> nn.Module:
        # The true boxes are always among the proposals, so there are always this many positives to sample.
        positive_share = OBJECTS / SAMPLED_PROPOSALS
        detector = detector_class(
            pyramid(range(1, 5)), COCO_CLASSES, box_positive_fraction=positive_share, **self.sizes()
        )
        heads, batch_size = detector.roi_heads, self.batch_size

        def set_threshold(_module: nn.Module, _inputs: Any, output: tuple[Tensor, Tensor]) -> None:
            """With random weights, no box would pass a fixed threshold, and the later heads would have no work."""
            scores = output[0].softmax(dim=-1)[:, 1:].flatten()
            least = scores.topk(min(CANDIDATES * batch_size, len(scores)), sorted=False).values.min()
            heads.score_thresh = torch.nextafter(least, torch.zeros_like(least))

        if self.test == "eval":
            heads.box_predictor.register_forward_hook(set_threshold)
        assert isinstance(detector, nn.Module)
        return detector
