"""torch.compile with the back end that traces forward and backward, and then runs the eager kernels."""

from benchsuite.zoo.backends import TorchCompile

BACKEND = TorchCompile("aot_eager")
