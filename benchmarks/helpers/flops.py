"""The FLOPs of a step, by torch's own counter and in a result."""

import torch
from torch.utils import flop_counter as counting


class Counter(counting.FlopCounterMode):
    """It has no formulas for a CPU's fused kernels. Attention gets that of a GPU, and the others are switched off.

    As in docs/profiling/flops.md, backward counts the gradients, and not the scores that the kernel computes again.
    """

    def __init__(self):
        aten = torch.ops.aten
        formulas = {
            aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **_: counting.sdpa_flop_count(
                *shapes[:3]
            ),
            aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *shapes, **_: (
                2 * counting.sdpa_flop_count(*shapes[1:4])
            ),
        }
        super().__init__(display=False, custom_mapping=formulas)

    def __enter__(self):
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.mkldnn.enabled = False
        return super().__enter__()


def flops_in(result):
    root = result["profile"]["layers"][0]
    return root["forward_flops"] and sum(root[f"{phase}_flops"] or 0 for phase in ("forward", "backward", "recompute"))
