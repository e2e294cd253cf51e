"""Says which faster settings a model, an optimizer and a device can have."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

# AdamW is a subclass of Adam.
FUSABLE = (torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad)


def can_fuse(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, FUSABLE) and not any(group.get("fused") for group in optimizer.param_groups)


def is_channels_last(model: nn.Module) -> bool:
    """Whether `model.to(memory_format=torch.channels_last)` would change no weight."""
    weights = (each for each in model.parameters() if not is_lazy(each) and each.dim() == 4 and not each.is_mkldnn)
    return all(each.stride(1) == 1 and each.stride(3) == each.size(1) for each in weights)


def has_bf16(device: torch.device) -> bool | None:
    """Whether it has instructions for products in bf16. torch emulates them elsewhere, which is slow."""
    if device.type == "cpu":
        return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else None
