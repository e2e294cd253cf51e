"""Decision Transformer (Chen et al., 2021): the next action, from earlier states, actions and returns."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from transformers import DecisionTransformerConfig, DecisionTransformerModel

from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel

CONTEXT = 20


class Model(TransformersModel):
    architecture = DecisionTransformerModel
    config = DecisionTransformerConfig(bos_token_id=0, eos_token_id=0)
    unit = "trajectories"

    def around(self, network: Any) -> nn.Module:
        for unused in (network.encoder.wte, network.predict_state, network.predict_return):
            unused.requires_grad_(False)
        return super().around(network)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        config, shape = self._config(), (self.batch_size, CONTEXT)
        actions = torch.randn(*shape, config.act_dim).tanh()
        inputs = {
            "states": torch.randn(*shape, config.state_dim),
            "actions": actions,
            "returns_to_go": torch.rand(*shape, 1),
            "timesteps": torch.arange(CONTEXT).repeat(self.batch_size, 1),
            "attention_mask": torch.ones(shape, dtype=torch.long),
        }
        return inputs, actions

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return mse_loss(output.action_preds.float(), target)
