import pytest
import torch

from benchsuite import Options
from benchsuite.zoo.backends import backend_of


@pytest.mark.parametrize(
    ("backend", "mode"), [("cudagraph", "default"), ("cudagraph", "max-autotune"), ("inductor", "reduce-overhead")]
)
def test_cuda_graphs_are_refused_on_the_cpu(backend, mode):
    options = Options(compile=True, backend=backend, compile_mode=mode)
    with pytest.raises(NotImplementedError, match="replays CUDA graphs"):
        backend_of(options).check(options, torch.device("cpu"))
