"""The training steps whose peaks milabench has measured on real GPUs. See real_gpus.py."""

import torch
from torch import nn


def _update(scaler, optimizer, loss):
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def _images(name, size, device, *, amp, layout=torch.contiguous_format):
    """Each step copies its batch to the GPU, in the dtype of autocast, while the last one is still alive."""
    import torchvision

    model = torchvision.models.get_model(name).to(device, memory_format=layout)
    images, labels, alive = torch.randn(size, 3, 224, 224), torch.randint(1000, (size,)), {}
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler(enabled=amp)

    def step():
        alive["images"] = images.to(device, torch.float16 if amp else torch.float32, memory_format=layout)
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, enabled=amp):
            alive["logits"] = model(alive["images"])
            _update(scaler, optimizer, nn.functional.cross_entropy(alive["logits"], labels.to(device)))

    return model, step


def _masked_words(config, length, size, device, *, amp):
    """The logits stay alive during backward, and the gradients are never set to None."""
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_config(config).to(device)
    batch = {name: torch.randint(config.vocab_size, (size, length)).to(device) for name in ("input_ids", "labels")}
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(enabled=amp)

    def step():
        with torch.autocast("cuda", torch.float16, enabled=amp):
            output = model(**batch)
        _update(scaler, optimizer, output.loss)

    return model, step


def convnext_large_fp32(size, device):
    return _images("convnext_large", size, device, amp=False)


def convnext_large_amp_fp16(size, device):
    return _images("convnext_large", size, device, amp=True)


def resnet50_amp_fp16(size, device):
    return _images("resnet50", size, device, amp=True, layout=torch.channels_last)


def bert_fp32(size, device):
    from transformers import BertConfig

    return _masked_words(BertConfig(), 512, size, device, amp=False)


def bert_amp_fp16(size, device):
    from transformers import BertConfig

    return _masked_words(BertConfig(), 512, size, device, amp=True)


def reformer_amp_fp16(size, device):
    from transformers import ReformerConfig

    return _masked_words(ReformerConfig(num_buckets=128), 4096, size, device, amp=True)
