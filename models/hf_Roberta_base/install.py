"""What hf_Roberta_base needs installed."""

from benchsuite.zoo.assets import hub
from benchsuite.zoo.datasets import WIKITEXT_2

WEIGHTS = hub(
    "FacebookAI/xlm-roberta-base",
    "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089",
    {
        "model.safetensors": ("6fd4797bc397c3b8b55d6bb5740366b57e6a3ce91c04c77f22aafc0c128e6feb", 1_115_567_652),
        "tokenizer.json": ("a898ea75433890f6610f4e470b8ebeb0c21dce5c8dd61f892eb09eb5919d2e2c", 9_096_718),
    },
)
DATASET = WIKITEXT_2
