"""2 of the 24 layers of gpt-oss-20b (OpenAI, 2025), with experts and attention sinks. Eval only."""

from transformers import GptOssConfig, GptOssForCausalLM

from benchsuite.zoo.transformers import CausalLanguageModel


def config_with(layers: int) -> GptOssConfig:
    return GptOssConfig(num_hidden_layers=layers, num_local_experts=32)


class Model(CausalLanguageModel):
    architecture = GptOssForCausalLM
    config = config_with(2)
