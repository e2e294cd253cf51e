"""SchNet (Schütt et al., 2017): a molecule's energy, and its forces as the gradient of that energy."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

from benchsuite.zoo import model

ATOMS, ELEMENTS, WIDTH, GAUSSIANS, LAYERS, CUTOFF, FORCE_WEIGHT = 21, 100, 128, 50, 6, 10.0, 100


class ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return softplus(x) - math.log(2)


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), ShiftedSoftplus(), nn.Linear(hidden, outputs))


class Interaction(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters, self.values = two_layers(GAUSSIANS, WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.update = two_layers(WIDTH, WIDTH, WIDTH)

    def forward(self, atoms: Tensor, distances: Tensor, weights: Tensor) -> Tensor:
        messages = self.filters(distances) * weights * self.values(atoms)[:, None]
        updated: Tensor = atoms + self.update(messages.sum(dim=2))
        return updated


class SchNet(nn.Module):
    centres: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centres", torch.linspace(0, CUTOFF, GAUSSIANS))
        self.elements, self.head = nn.Embedding(ELEMENTS, WIDTH), two_layers(WIDTH, WIDTH // 2, 1)
        self.layers = nn.ModuleList(Interaction() for _ in range(LAYERS))

    def energies(self, elements: Tensor, places: Tensor) -> Tensor:
        """The molecule is small, so all its pairs of atoms interact."""
        itself = torch.eye(ATOMS, dtype=places.dtype, device=places.device)[..., None]
        distances = ((places[:, None] - places[:, :, None]).square().sum(dim=-1, keepdim=True) + itself).sqrt()
        weights = (1 - itself) * (1 + (math.pi * distances / CUTOFF).clamp(max=math.pi).cos()) / 2
        # The limit keeps far Gaussians from becoming denormal numbers.
        expanded = (-0.5 * ((distances - self.centres) * (GAUSSIANS - 1) / CUTOFF).square()).clamp(min=-20).exp()
        atoms = self.elements(elements)
        for layer in self.layers:
            atoms = layer(atoms, expanded, weights)
        energies: Tensor = self.head(atoms).sum(dim=(1, 2))
        return energies

    def forward(self, elements: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            places = places.detach().requires_grad_()
            energies = self.energies(elements, places)
            (slopes,) = torch.autograd.grad(energies.sum(), places, create_graph=self.training)
        return energies if self.training else energies.detach(), -slopes


class Model(model.Model):
    """Training on the forces takes a gradient of a gradient."""

    unit = "molecules"

    def build(self) -> nn.Module:
        return SchNet()

    def make_batch(self) -> tuple[model.Inputs, tuple[Tensor, Tensor]]:
        places, forces = torch.randn(2, self.batch_size, ATOMS, 3)
        return (torch.randint(1, 9, (self.batch_size, ATOMS)), 2 * places), (torch.randn(self.batch_size), forces)

    def loss(self, output: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> Tensor:
        return mse_loss(output[0].float(), target[0]) + FORCE_WEIGHT * mse_loss(output[1].float(), target[1])
