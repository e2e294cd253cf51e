"""ResNet-50 with static int8 weights and activations, on a CPU. Eval only."""

from typing import Any

import torch
from torch import nn
from torch.ao import quantization
from torchvision.models.quantization import resnet50

from benchsuite.zoo.inputs.images import ImageClassifier


class Model(ImageClassifier):
    def _check_options(self) -> None:
        super()._check_options()
        if self.device.type != "cpu" or self.options.precision != "fp32":
            raise NotImplementedError("torch's int8 convolutions run only on a CPU, with inputs in fp32.")
        if self.options.compile:
            raise NotImplementedError("torch.compile and torch.export cannot trace its quantised tensors.")

    def build(self) -> nn.Module:
        module: Any = resnet50().eval()
        module.fuse_model()
        module.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        observed = quantization.prepare(module)
        with torch.no_grad():
            observed(torch.randn(1, 3, self.image_side, self.image_side))
        converted: nn.Module = quantization.convert(observed)
        return converted
