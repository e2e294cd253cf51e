"""GIN (Xu et al., 2018), as OGB's molhiv baseline has it: classifying many small molecules."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from benchsuite.zoo import model
from benchsuite.zoo.families.graphs import random_edges, summed

ATOMS, EDGES, WIDTH, LAYERS = 26, 56, 300, 5
# The number of values that each feature of an atom or a bond can have.
ATOM_FEATURES, BOND_FEATURES = (119, 4, 12, 12, 10, 6, 6, 2, 2), (5, 6, 2)


def random_features(count: int, sizes: tuple[int, ...]) -> Tensor:
    """As rows of one embedding table."""
    return torch.stack([sum(sizes[:at]) + torch.randint(size, (count,)) for at, size in enumerate(sizes)], dim=1)


class Layer(nn.Module):
    def __init__(self, is_last: bool) -> None:
        super().__init__()
        self.bonds, self.epsilon = nn.Embedding(sum(BOND_FEATURES), WIDTH), nn.Parameter(torch.zeros(1))
        self.update = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.BatchNorm1d(2 * WIDTH), nn.ReLU())
        self.update.extend([nn.Linear(2 * WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)])
        self.update.extend([nn.Identity() if is_last else nn.ReLU(), nn.Dropout()])

    def forward(self, atoms: Tensor, edges: Tensor, bonds: Tensor) -> Tensor:
        messages = (atoms.index_select(0, edges[0]) + self.bonds(bonds).sum(dim=1)).relu()
        updated: Tensor = self.update((1 + self.epsilon) * atoms + summed(messages, edges[1], len(atoms)))
        return updated


class GIN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.atoms, self.head = nn.Embedding(sum(ATOM_FEATURES), WIDTH), nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList(Layer(number == LAYERS - 1) for number in range(LAYERS))

    def forward(self, features: Tensor, edges: Tensor, bonds: Tensor) -> Tensor:
        atoms = self.atoms(features).sum(dim=1)
        for layer in self.layers:
            atoms = layer(atoms, edges, bonds)
        logits: Tensor = self.head(atoms.unflatten(0, (-1, ATOMS)).mean(dim=1))
        return logits


class Model(model.Model):
    unit = "molecules"

    def build(self) -> nn.Module:
        return GIN()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        size = self.batch_size
        atoms, bonds = random_features(size * ATOMS, ATOM_FEATURES), random_features(size * EDGES, BOND_FEATURES)
        return (atoms, random_edges(size, ATOMS, EDGES), bonds), torch.rand(size, 1).round()

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(output.float(), target)
