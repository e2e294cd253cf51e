"""MoCo (He et al., 2019), with ResNet-50, its slow copy and a queue of 65,536 keys: contrastive learning."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchvision.models import resnet50

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.model import Inputs

WIDTH, QUEUE, KEPT, TEMPERATURE = 128, 65_536, 0.999, 0.07


class MoCo(nn.Module):
    queue: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.encoder = resnet50(num_classes=WIDTH)
        self.slow_encoder = deepcopy(self.encoder).requires_grad_(False)
        self.register_buffer("queue", normalize(torch.randn(QUEUE, WIDTH)))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Each image's scores for its own key and for the queue. In training, the new keys then join the queue."""
        queries, keys = normalize(self.encoder(first)), normalize(self.slow_encoder(second))
        scores = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ self.queue.T], dim=1)
        if self.training:
            self.queue = torch.cat([keys.to(self.queue.dtype), self.queue])[:QUEUE]
        return scores / TEMPERATURE


class Model(ImageModel):
    def build(self) -> nn.Module:
        self._moco = MoCo()
        return self._moco

    def make_batch(self) -> tuple[Inputs, Tensor]:
        images = self.images()
        return (images, images.flip(3)), torch.zeros(self.batch_size, dtype=torch.long)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target)

    def make_optimizer(self) -> torch.optim.Optimizer:
        optimizer, average = super().make_optimizer(), get_ema_multi_avg_fn(KEPT)
        slow, fast = self._moco.slow_encoder, self._moco.encoder
        optimizer.register_step_post_hook(lambda *_: average([*slow.parameters()], [*fast.parameters()], None))
        return optimizer
