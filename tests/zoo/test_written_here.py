"""The models whose arithmetic is this project's own, and those whose work would depend on their weights."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from transformers import Mamba2Config
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from zoo_models import OFFLINE, small_class

from benchsuite import Options
from benchsuite.profiler.capture.tree import Tree
from benchsuite.profiler.passes.counting import count
from models import dp_sgd, gat, graphsage, mamba2, schnet, shallow_water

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


def test_graph_attention_is_a_softmax_over_each_node_s_edges():
    torch.manual_seed(0)
    layer, nodes, linked = gat.GraphAttention(3, 2, 4), torch.randn(5, 3), (torch.rand(5, 5) + torch.eye(5)) > 0.5
    values = layer.values(nodes).view(5, 2, 4)
    as_source, as_target = (values * layer.scoring).sum(dim=-1)
    scores = torch.nn.functional.leaky_relu(as_source[:, None] + as_target, 0.2)
    weights = scores.masked_fill(~linked[..., None], -torch.inf).softmax(dim=0)
    torch.testing.assert_close(layer(nodes, linked.nonzero().T), torch.einsum("sth,shw->thw", weights, values))


def test_dp_sgd_clips_each_sample_s_own_gradient(monkeypatch):
    monkeypatch.setattr(dp_sgd, "NOISE", 0)
    model = dp_sgd.Model("train", "cpu", 2, Options(**OFFLINE))
    model.backward(model.forward())
    network, clipped = model.module.network, []
    given = parameters_to_vector(parameter.grad for parameter in network.parameters())
    for image, label in zip(*model.example_inputs, strict=True):
        loss = torch.nn.functional.cross_entropy(network(image[None]), label[None])
        gradient = parameters_to_vector(torch.autograd.grad(loss, list(network.parameters()))).double()
        assert gradient.norm() > 1
        clipped.append(gradient / gradient.norm())
    assert (given - sum(clipped) / 2).norm() < 0.01


def test_schnet_s_forces_are_the_slope_of_its_energy():
    torch.manual_seed(0)
    network, elements = schnet.SchNet().double().eval(), torch.ones(1, schnet.ATOMS, dtype=torch.long)
    places, way = torch.randn(2, 1, schnet.ATOMS, 3, dtype=torch.float64)
    (after, _), (before, forces) = network(elements, places + 1e-7 * way), network(elements, places)
    assert (after - before).item() / 1e-7 == pytest.approx(-(forces * way).sum().item(), rel=1e-3)


def test_the_shallow_water_keeps_its_mass():
    model = shallow_water.Model("eval", "cpu", 1, Options(**OFFLINE))
    (before,), (after,) = model.example_inputs, model.invoke()
    assert after[:, 0].std() < before[:, 0].std() / 2
    torch.testing.assert_close(after.mean(dim=(2, 3)), before.mean(dim=(2, 3)))
