"""MobileNetV2 in quantisation-aware training (Jacob et al., 2017), which rounds to int8 in floats."""

from typing import Any

import torch
from torch import nn
from torch.ao import quantization
from torchvision.models.quantization import mobilenet_v2

from benchsuite.zoo.inputs.images import ImageClassifier


class Model(ImageClassifier):
    def _check_options(self) -> None:
        super()._check_options()
        if self.options.precision not in ("fp32", "tf32", "torch_default"):
            raise NotImplementedError("torch's fake quantisation keeps its ranges in fp32 only.")

    def build(self) -> nn.Module:
        module: Any = mobilenet_v2().train()
        module.fuse_model(is_qat=True)
        module.qconfig = quantization.get_default_qat_qconfig("x86")
        prepared: nn.Module = quantization.prepare_qat(module)
        if self.test == "eval":  # The ranges are found once, and then stay fixed.
            with torch.no_grad():
                prepared(torch.randn(2, 3, self.image_side, self.image_side))
            prepared.apply(quantization.disable_observer)
        return prepared
