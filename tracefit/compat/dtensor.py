"""Between a DTensor and its local tensor. The public `to_local` and `from_local` each cost an autograd function."""

import torch
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def like(model: torch.Tensor | None, part: torch.Tensor | None) -> torch.Tensor | None:
    """`part` as this rank's share of a tensor that is laid out like `model`."""
    if part is None or not isinstance(model, DTensor):
        return part
    return DTensor(part, model._spec, requires_grad=False)
