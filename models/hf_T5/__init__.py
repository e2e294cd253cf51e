"""T5-small (Raffel et al., 2019): sequence-to-sequence language modelling."""

from transformers import T5ForConditionalGeneration

from benchsuite.zoo.transformers import SequenceToSequenceModel


class Model(SequenceToSequenceModel):
    architecture = T5ForConditionalGeneration
    train_length, eval_length = 1024, 2048
    start_token_id = 0
