import torch
from torchvision.ops import nms

from benchsuite.runner import messages
from benchsuite.runner.worker.replies import reply_to


def test_a_missing_kernel_of_torchvision_is_named_without_its_source_file():
    boxes = torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16)
    failure = reply_to(messages.WarmUp(), lambda _: nms(boxes, boxes[:, 0], 0.5))
    assert (failure.status, failure.error) == ("unsupported", """"nms_kernel" not implemented for 'BFloat16'""")
