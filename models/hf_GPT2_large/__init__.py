"""GPT-2 large (Radford et al., 2019): causal language modelling."""

from transformers import GPT2Config, GPT2LMHeadModel

from benchsuite.zoo.transformers import CausalLanguageModel


class Model(CausalLanguageModel):
    architecture = GPT2LMHeadModel
    config = GPT2Config(n_embd=1280, n_layer=36, n_head=20)
    train_length, eval_length = 512, 1024
