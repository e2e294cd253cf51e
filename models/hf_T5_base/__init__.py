"""T5-base (Raffel et al., 2019): sequence-to-sequence language modelling."""

from transformers import T5Config, T5ForConditionalGeneration

from benchsuite.zoo.transformers import SequenceToSequenceModel


class Model(SequenceToSequenceModel):
    architecture = T5ForConditionalGeneration
    config = T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
    train_length, eval_length = 1024, 2048
    start_token_id = 0
