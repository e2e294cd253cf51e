"""torch.compile with the back end that only replays eager kernels as CUDA graphs."""

from benchsuite.zoo.backends import TorchCompile

BACKEND = TorchCompile("cudagraphs")
