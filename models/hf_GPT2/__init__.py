"""GPT-2 (Radford et al., 2019): causal language modelling."""

from transformers import GPT2LMHeadModel

from benchsuite.zoo.transformers import CausalLanguageModel


class Model(CausalLanguageModel):
    architecture = GPT2LMHeadModel
    train_length, eval_length = 512, 1024
