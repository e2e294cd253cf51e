"""Lets one process play rank 0 of a job, for the rest of its life. Its collectives move nothing."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchsuite.profiler.capture.torch_private.hooks import Function

MIB = 2**20


def _init_ddp(
    self: Any,
    module: nn.Module,
    *_: Any,
    bucket_cap_mb: float | None = None,
    gradient_as_bucket_view: bool = False,
    **__: Any,
) -> None:
    """DDP's C++ needs CUDA's events. All that it holds is a second copy of the gradients, in buckets."""
    nn.Module.__init__(self)
    self.module, self.require_backward_grad_sync, self.buckets = module, True, []
    members: list[Tensor] = []
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad][::-1]
    for parameter in trained:
        members.append(parameter)
        if sum(each.nbytes for each in members) >= (bucket_cap_mb or 25) * MIB or parameter is trained[-1]:
            bucket = parameter.new_empty(sum(each.numel() for each in members))
            self.buckets.append(bucket)
            for member, view in zip(members, bucket.split([each.numel() for each in members]), strict=True):
                if gradient_as_bucket_view:
                    member.register_post_accumulate_grad_hook(_gradient_becomes(view.view(member.shape)))
            members = []


def _gradient_becomes(view: Tensor) -> Function:
    return lambda parameter: setattr(parameter, "grad", view)


def install(ranks: int, claim_gradients: Function) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def init_process_group(*_: Any, **__: Any) -> None:
        start("fake", rank=0, world_size=ranks, store=FakeStore())

    def init_ddp(self: Any, *args: Any, **kwargs: Any) -> None:
        _init_ddp(self, *args, **kwargs)
        claim_gradients(self.buckets)

    start = dist.init_process_group
    dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group
    vars(dist.device_mesh)["init_process_group"] = init_process_group
    vars(dist)["barrier"] = lambda *_, **__: None
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    methods = {
        "__init__": init_ddp,
        "forward": lambda self, *args, **kwargs: self.module(*args, **kwargs),
        "train": nn.Module.train,
        "register_comm_hook": lambda *_: None,
    }
    for name, method in methods.items():
        setattr(DistributedDataParallel, name, method)


def skip_collective(operator: Any, args: tuple[Any, ...]) -> Any:
    """An operator of c10d returns some of its arguments, and then a handle to wait for."""
    done = torch._C._distributed_c10d.FakeWork().boxed()
    returns = len(operator._schema.returns)
    return (args[0], done) if returns == 2 else done if returns else None
