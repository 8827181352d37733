"""Between a DTensor and its local tensor. The public `to_local` and `from_local` each cost an autograd function."""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim.optimizer import register_optimizer_step_post_hook


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def like(model: torch.Tensor | None, part: torch.Tensor | None) -> torch.Tensor | None:
    """`part` as this rank's share of a tensor that is laid out like `model`."""
    if part is None or not isinstance(model, DTensor):
        return part
    return DTensor(part, model._spec, requires_grad=False)


def parameter(part: torch.Tensor, mesh: Any, placement: Any, shape: torch.Size, requires_grad: bool) -> Any:
    """What `nn.Parameter(DTensor.from_local(...))` gives, without an autograd function and a dispatch."""
    spec = DTensorSpec(mesh, (placement,), TensorMeta(shape, torch.empty(shape, device="meta").stride(), part.dtype))
    result = DTensor(part.detach().contiguous(), spec, requires_grad=requires_grad)
    vars(result)["_is_param"] = True
    return result


@functools.cache
def count_optimizer_writes() -> None:
    """`foreach` and `fused` optimizers leave a DTensor's version as it was, so backward would miss the change."""
    register_optimizer_step_post_hook(_increment_versions)


def _increment_versions(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    stepped = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
    torch.autograd.graph.increment_version([each for each in stepped if isinstance(each, DTensor)])
