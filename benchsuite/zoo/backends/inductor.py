"""torch.compile with its default back end."""

from benchsuite.zoo.backends import TorchCompile

BACKEND = TorchCompile("inductor")
