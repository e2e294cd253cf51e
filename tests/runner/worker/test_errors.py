import pytest
import torch
from torchvision.ops import nms

from benchsuite.runner.worker.errors import as_run_error


def test_a_missing_kernel_of_torchvision_is_named_without_its_source_file():
    boxes = torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16)
    with pytest.raises(RuntimeError) as raised:
        nms(boxes, boxes[:, 0], 0.5)
    failure = as_run_error(raised.value)
    assert (failure.status, failure.cause) == ("unsupported", """"nms_kernel" not implemented for 'BFloat16'""")
