"""DP-SGD (Abadi et al., 2016) on ResNet-18 with group norm: a gradient for each sample, with vmap."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn.functional import cross_entropy
from torchvision.models import resnet18

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

CLASSES, LONGEST_GRADIENT, NOISE = 10, 1.0, 1.0


class PrivateGradients(nn.Module):
    """In training, returns the loss, and the mean of the samples' clipped gradients with noise."""

    def __init__(self) -> None:
        super().__init__()
        self.network = resnet18(num_classes=CLASSES, norm_layer=partial(nn.GroupNorm, 32))

    def _loss(self, weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return cross_entropy(functional_call(self.network, weights, (image[None],)), label[None])

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        if not self.training:
            return (self.network(images),)
        weights = {name: parameter.detach() for name, parameter in self.network.named_parameters()}
        gradients, losses = vmap(grad_and_value(self._loss), in_dims=(None, 0, 0))(weights, images, labels)
        norms = torch.stack([each.flatten(1).norm(dim=1) for each in gradients.values()]).norm(dim=0)
        kept = (LONGEST_GRADIENT / norms).clamp(max=1)
        sums = [torch.tensordot(kept.to(each.dtype), each, dims=1) for each in gradients.values()]
        return losses.mean(), *(
            (each + NOISE * LONGEST_GRADIENT * torch.randn_like(each)) / len(images) for each in sums
        )


class Model(ImageModel):
    image_side = 32

    def build(self) -> nn.Module:
        return PrivateGradients()

    def _check_options(self) -> None:
        super()._check_options()
        if self.test == "train" and self.options.precision == "amp_fp16":
            raise NotImplementedError("dp_sgd clips its gradients itself, so a GradScaler cannot scale them.")

    def make_batch(self) -> tuple[Inputs, None]:
        return (self.images(), torch.randint(CLASSES, (self.batch_size,))), None

    def loss(self, output: tuple[Tensor, ...], target: None) -> Tensor:
        """Backward gives these gradients to the parameters, so that DDP and the optimizer work as usual."""
        loss, *gradients = output
        return loss + Given.apply(gradients, *self.module.parameters())  # type: ignore[no-any-return]


class Given(torch.autograd.Function):
    """A zero whose gradients are given."""

    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.gradients
