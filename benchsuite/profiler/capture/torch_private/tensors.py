"""The parts of sparse tensors, views and tensor subclasses. Callers require `table.TENSORS` first."""

import torch
from torch import Tensor


def is_fake(kind: type) -> bool:
    return issubclass(kind, torch._subclasses.FakeTensor)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout not in (torch.strided, torch.jagged) and not tensor.is_mkldnn


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The values of a sparse tensor, and then its indices. This also works on an uncoalesced tensor."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        return tensor._values(), tensor._indices()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.values(), tensor.crow_indices(), tensor.col_indices()
    return tensor.values(), tensor.ccol_indices(), tensor.row_indices()


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that hold the data of a wrapper subclass, such as a DTensor. None for any other tensor."""
    if not torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):
        return None
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for part in parts if isinstance(part, Tensor)]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base
