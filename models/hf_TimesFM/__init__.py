"""TimesFM 2.0 500M (Das et al., 2023): forecasting 128 values of a time series."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers import TimesFmModelForPrediction

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel


class Model(TransformersModel):
    """A sample is a random walk."""

    architecture = TimesFmModelForPrediction
    unit = "series"

    def build(self) -> nn.Module:
        module = super().build()
        for name, parameter in module.named_parameters():
            if name.endswith("scaling"):
                nn.init.zeros_(parameter)
        return module

    def make_batch(self) -> tuple[Inputs, Tensor]:
        lengths = [self._config().context_length, self._config().horizon_length]
        past, future = torch.randn(self.batch_size, sum(lengths)).cumsum(dim=1).split(lengths, dim=1)
        return {"past_values": list(past), "freq": [0] * self.batch_size}, future

    def loss(self, output: Any, target: Tensor) -> Tensor:
        errors = target[..., None] - output.full_predictions[..., 1:].float()
        quantiles = torch.linspace(0.1, 0.9, 9, device=target.device)
        pinball = torch.maximum(quantiles * errors, (quantiles - 1) * errors).mean()
        return mse_loss(output.mean_predictions.float(), target) + pinball
