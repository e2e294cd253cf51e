"""The family of timm's models."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from benchsuite.zoo.inputs.images import ImageClassifier
from benchsuite.zoo.loading.checkpoints import StateDict
from benchsuite.zoo.loading.checkpoints.fit import STEP_COUNT, DoesNotFit, Layout, check_not_quantized, load_into
from benchsuite.zoo.loading.checkpoints.formats import some_of

LEARNING_RATE = 1e-5


def _with_nonzero_weights(module: nn.Module) -> nn.Module:
    """timm initialises some gains and heads to zero. That would make the gradients of earlier layers zero."""
    for name, parameter in module.named_parameters():
        if name.endswith(("weight", "gain")) and not parameter.any():
            nn.init.normal_(parameter, mean=0.1 if parameter.dim() < 2 else 0.0, std=0.02)
    return module


def _converted(architecture: str, state: StateDict) -> tuple[StateDict, list[str]]:
    """What timm makes of a checkpoint, and the keys that it found no values for.

    timm has a filter for each architecture's older checkpoints, which only `create_model` applies. That does not return
    the missing keys, and for some architectures allows them, so a hook collects them.
    """
    reports: list[Any] = []

    def watch(_parent: nn.Module, _name: str, child: nn.Module | None) -> None:
        if child is not None:
            child.register_load_state_dict_post_hook(lambda _, report: reports.append(report))

    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    if not tensors:  # timm would download its own weights.
        raise ValueError("there are no tensors")
    source = {"state_dict": tensors, "source": "", "custom_load": False}
    with register_module_module_registration_hook(watch):
        module = timm.create_model(architecture, pretrained=True, pretrained_cfg_overlay=source)
    return module.state_dict(), [key for key in reports[-1].missing_keys if not key.endswith(STEP_COUNT)]


class Classifier(ImageClassifier):
    """Set `architecture` to a timm name. Its tag, if any, selects the image size and normalisation."""

    def build(self) -> nn.Module:
        module: Any = timm.create_model(self.architecture, pretrained=False)
        settings = module.pretrained_cfg
        self.image_side, self.mean, self.std = settings["input_size"][-1], settings["mean"], settings["std"]
        # A backbone that was published without a head returns its features.
        self.classes = module.num_classes or getattr(module, "head_hidden_size", module.num_features)
        assert isinstance(module, nn.Module)
        return _with_nonzero_weights(module)

    def build_from(self, state: StateDict) -> nn.Module:
        module, state = self.build(), self._renamed(state)
        try:
            load_into(module, state)
        except DoesNotFit as refusal:
            check_not_quantized(state)
            Layout(module).check_tensors(state)
            try:
                converted, missing = _converted(self.architecture, state)
            except Exception:  # The filters raise many error types for keys that they do not expect.
                raise refusal from None
            is_custom = self.weights.kind == "custom"
            if missing and is_custom:
                raise
            load_into(module, converted)
            if missing:
                self.warnings.append(f"timm's pretrained weights have no values for {some_of(missing)}.")
            if is_custom:
                self.warnings.append(f"timm converted the weights, which did not fit as they were: {refusal.cause}.")
        return module

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.module.parameters(), lr=LEARNING_RATE, momentum=0.9)
