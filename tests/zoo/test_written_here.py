"""The models whose arithmetic is this project's own, and those whose work would depend on their weights."""

import pytest
import torch
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from zoo_models import OFFLINE, small_class

from benchsuite import Options
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.counting import count
from models import graphsage, mamba2

pytestmark = pytest.mark.slow


def test_mamba2_s_mixer_computes_what_transformers_does():
    torch.manual_seed(0)
    ours = mamba2.Mixer(64)
    theirs = Mamba2Mixer(Mamba2Config(hidden_size=64, num_heads=2, n_groups=1, chunk_size=32), 0).eval()
    theirs.load_state_dict(ours.state_dict())
    tokens = torch.randn(2, 3 * mamba2.CHUNK, 64)
    torch.testing.assert_close(ours(tokens), theirs(tokens), atol=1e-4, rtol=1e-4)


def test_graphsage_takes_the_mean_of_a_node_s_neighbours():
    torch.manual_seed(0)
    layer, nodes = graphsage.MeanAggregation(3, 2), torch.randn(3, 3)
    edges, degrees = torch.tensor([[1, 2, 0], [0, 0, 1]]), torch.tensor([[2], [1], [1]])
    means = torch.stack([nodes[1:].mean(dim=0), nodes[0], torch.zeros(3)])
    torch.testing.assert_close(layer(nodes, edges, degrees), layer.own(nodes) + layer.neighbours(means))


@pytest.mark.models(that=lambda name: name.startswith(("vision_", "hf_Mixtral")) or name.endswith("_generate"))
def test_other_weights_do_the_same_arithmetic(zoo_name):
    # A smaller image holds fewer than a detector's 1,000 proposals.
    sized = type("Model", (small_class(zoo_name),), {"image_side": 224})
    models = [sized("eval", "cpu", 1, Options(seed=seed, **OFFLINE)) for seed in (0, 1)]
    first, second = (count(Tree(model.module), model.invoke).flops_by_dtype.total() for model in models)
    assert first == second > 0
