"""What raft_large needs installed."""

from benchsuite.zoo.assets import published
from benchsuite.zoo.datasets import IMAGENETTE

WEIGHTS = published("https://download.pytorch.org/models/raft_large_C_T_SKHT_V2-ff5fadd5.pth", 21_107_000)
DATASET = IMAGENETTE
