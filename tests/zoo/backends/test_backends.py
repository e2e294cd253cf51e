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


def test_a_mode_of_inductor_is_refused_by_aot_eager():
    options = Options(compile=True, backend="aot_eager", compile_mode="max-autotune")
    with pytest.raises(NotImplementedError, match="max-autotune is a mode of inductor"):
        backend_of(options).check(options, torch.device("cpu"))
