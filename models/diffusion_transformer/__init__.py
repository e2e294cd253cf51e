"""DiT-S/2 (Peebles and Xie, 2022): one denoising step on the latents of 256 px images."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, mse_loss, pixel_shuffle, scaled_dot_product_attention, silu

from benchsuite.zoo import model
from benchsuite.zoo.families.diffusion import noised, timestep_features

CHANNELS, SIDE, PATCH, CLASSES = 4, 32, 2, 1000
WIDTH, HEADS, LAYERS, FREQUENCIES = 384, 6, 12, 256


def modulated(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layer_norm(tokens, (WIDTH,), eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    """The paper initialises the modulation to zero. This does not, because the other weights would get no gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, tokens: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition).chunk(6, dim=-1)
        heads = self.qkv(modulated(tokens, shift, scale)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + gate * self.out(scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        output: Tensor = tokens + mlp_gate * self.mlp(modulated(tokens, mlp_shift, mlp_scale))
        return output


class DiT(nn.Module):
    positions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(CHANNELS, WIDTH, PATCH, PATCH)
        grid = torch.cartesian_prod(*[torch.arange(SIDE // PATCH)] * 2)
        self.register_buffer("positions", timestep_features(grid.flatten(), WIDTH // 2).view(-1, WIDTH))
        self.time = nn.Sequential(nn.Linear(FREQUENCIES, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.label = nn.Embedding(CLASSES + 1, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.modulation, self.head = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, CHANNELS * PATCH**2)

    def forward(self, latents: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        time = self.time(timestep_features(timesteps, FREQUENCIES).to(latents.dtype))
        condition = silu(time + self.label(labels))[:, None]
        tokens = self.patches(latents).flatten(2).mT + self.positions
        for block in self.blocks:
            tokens = block(tokens, condition)
        patches = self.head(modulated(tokens, *self.modulation(condition).chunk(2, dim=-1)))
        return pixel_shuffle(patches.mT.unflatten(2, (SIDE // PATCH, -1)), PATCH)


class Model(model.Model):
    unit = "images"

    def build(self) -> nn.Module:
        return DiT()

    def make_batch(self) -> tuple[model.Inputs, Tensor]:
        latents, timesteps, noise = noised(torch.randn(self.batch_size, CHANNELS, SIDE, SIDE))
        return (latents, timesteps, torch.randint(CLASSES, (self.batch_size,))), noise

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return mse_loss(output.float(), target)
