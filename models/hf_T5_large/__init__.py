"""T5-large (Raffel et al., 2019): sequence-to-sequence language modelling."""

from transformers import T5Config, T5ForConditionalGeneration

from benchsuite.zoo.transformers import SequenceToSequenceModel


class Model(SequenceToSequenceModel):
    architecture = T5ForConditionalGeneration
    config = T5Config(d_model=1024, d_ff=4096, num_layers=24, num_heads=16)
    start_token_id = 0
