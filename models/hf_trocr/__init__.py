"""TrOCR small (Li et al., 2021): reading a line of text."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeiTConfig, TrOCRConfig, VisionEncoderDecoderConfig, VisionEncoderDecoderModel

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel, shifted

VOCABULARY, LINE_TOKENS, START = 64_044, 32, 2


class Model(TransformersModel, ImageModel):
    architecture = VisionEncoderDecoderModel
    config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        DeiTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, image_size=384),
        TrOCRConfig(
            vocab_size=VOCABULARY,
            d_model=256,
            decoder_layers=6,
            decoder_attention_heads=8,
            decoder_ffn_dim=1024,
            cross_attention_hidden_size=384,
            activation_function="relu",
            scale_embedding=True,
            tie_word_embeddings=False,
            use_cache=False,
        ),
    )
    image_side = 384
    mean = std = (0.5, 0.5, 0.5)

    def around(self, network: Any) -> nn.Module:
        network.encoder.pooler.requires_grad_(False)  # Nothing reads it.
        return super().around(network)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        line = torch.randint(VOCABULARY, (self.batch_size, LINE_TOKENS))
        return {"pixel_values": self.images(), "decoder_input_ids": shifted(line, START)}, line

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return TextModel.token_loss(output.logits, target)
