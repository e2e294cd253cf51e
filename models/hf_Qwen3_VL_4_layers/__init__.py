"""Qwen3-VL-2B (Bai et al., 2025) with 4 of 24 image layers and 4 of 28 text layers: answering about an image."""

from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from benchsuite.zoo.inputs.images import ImageModel
from benchsuite.zoo.inputs.text import TextModel
from benchsuite.zoo.model import Inputs
from benchsuite.zoo.transformers import TransformersModel

PATCH, MERGED, FRAMES, TEXT_TOKENS = 16, 2, 2, 64


def config_with(text_layers: int, image_layers: int) -> Qwen3VLConfig:
    text = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    image = {"hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
    taps = [image_layers * quarter // 4 - 1 for quarter in (1, 2, 3)]
    return Qwen3VLConfig(
        text_config=text | {"num_hidden_layers": text_layers, "use_cache": False},
        vision_config=image | {"depth": image_layers, "deepstack_visual_indexes": taps},
        tie_word_embeddings=True,
    )


class Model(TransformersModel, ImageModel):
    architecture = Qwen3VLForConditionalGeneration
    config = config_with(4, 4)
    image_side = 384
    mean = std = (0.5, 0.5, 0.5)

    def make_batch(self) -> tuple[Inputs, Tensor]:
        """An image counts as two equal frames. Patches that will be merged into one token are next to each other."""
        config, side = self._config(), self.image_side // PATCH
        blocks = self.images().view(-1, 3, 1, side // MERGED, MERGED, PATCH, side // MERGED, MERGED, PATCH)
        patches = blocks.repeat_interleave(FRAMES, dim=2).permute(0, 3, 6, 4, 7, 1, 2, 5, 8).flatten(5).flatten(0, 4)
        image = [config.image_token_id] * (side // MERGED) ** 2
        prompt = torch.tensor([config.vision_start_token_id, *image, config.vision_end_token_id])
        text = torch.randint(config.vision_start_token_id, (self.batch_size, TEXT_TOKENS + 1))
        tokens = torch.cat([prompt.expand(self.batch_size, -1), text[:, :-1]], dim=1)
        inputs = {
            "input_ids": tokens,
            "mm_token_type_ids": (tokens == config.image_token_id).int(),
            "pixel_values": patches,
            "image_grid_thw": torch.tensor([[1, side, side]] * self.batch_size),
            "logits_to_keep": TEXT_TOKENS,
        }
        return inputs, text[:, 1:].contiguous()

    def loss(self, output: Any, target: Tensor) -> Tensor:
        return TextModel.token_loss(output.logits, target)
