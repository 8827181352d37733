"""Gradients under `no_sync()`: each rank keeps its own, whole, until a later backward pass reduces them.

They are kept in `.grad`, as DTensors that are a partial sum over the ranks. So `zero_grad` discards them, and whoever
reads them early gets the true mean.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tracefit.compat import dtensor
from tracefit.executors.gradients import can_add_in_place
from tracefit.executors.symbols import Operator
from tracefit.ranks import lost_contact


class Sync(Enum):
    """What a backward pass does with the parameters' gradients."""

    REDUCE = "reduces its gradients"
    KEEP = "is under no_sync()"
    MERGE = "reduces its gradients with those from under no_sync()"


def is_unsynced(tensor: torch.Tensor | None) -> bool:
    gradient = tensor.grad if isinstance(tensor, DTensor) else None
    return isinstance(gradient, DTensor) and any(each.is_partial() for each in gradient.placements)


def can_merge(tensor: torch.Tensor | None) -> bool:
    """A hook must see each gradient once, so it must not get a sum that contains earlier ones."""
    return tensor is not None and is_unsynced(tensor) and can_add_in_place(tensor)


def _count(parameter: Any, dims: Sequence[int]) -> int:
    return math.prod(map(parameter.device_mesh.size, dims))


def _partial(parameter: Any, whole: torch.Tensor, dims: Sequence[int]) -> DTensor:
    placements = [Partial() if dim in dims else each for dim, each in enumerate(parameter.placements)]
    return dtensor.wrap(whole, parameter.device_mesh, placements, parameter.shape)


def _spread(parameter: Any, shape: torch.Size, dims: Sequence[int]) -> DTensor:
    """The present, reduced gradient as a partial sum."""
    mesh, own = parameter.device_mesh, dtensor.local(parameter.grad).detach()
    target = whole = own.new_zeros(shape)
    copies = _count(parameter, dims)
    for dim in dims:
        if not parameter.placements[dim].is_replicate():
            target, copies = target.chunk(mesh.size(dim))[mesh.get_local_rank(dim)], copies // mesh.size(dim)
    torch.div(own, copies, out=target)
    return _partial(parameter, whole, dims)


def _keep(gradient: torch.Tensor, inputs: Sequence[Any], index: int, dims: Sequence[int]) -> DTensor | None:
    """`dims` are the mesh dimensions over which gradients are averaged."""
    parameter = inputs[index]
    gradient = gradient.to(parameter.device)
    if parameter.grad is not None and not is_unsynced(parameter):
        parameter.grad = _spread(parameter, gradient.shape, dims)
    if can_add_in_place(parameter):
        dtensor.local(parameter.grad).add_(gradient, alpha=1 / _count(parameter, dims))
        return None
    whole = gradient.to(parameter.dtype, copy=True, memory_format=torch.contiguous_format)
    return _partial(parameter, whole.div_(_count(parameter, dims)), dims)


def _merge(gradient: torch.Tensor, inputs: Sequence[Any], index: int, dims: Sequence[int]) -> torch.Tensor:
    """This rank's whole gradient since the last reduction, which is taken out of `.grad`."""
    parameter = inputs[index]
    if not can_merge(parameter):
        return gradient.to(parameter.dtype)
    total, parameter.grad = dtensor.local(parameter.grad).to(gradient.device), None
    return torch.add(gradient, total, alpha=_count(parameter, dims), out=total).to(parameter.dtype)


keep = Operator("keep_unsynced", _keep)
merge = Operator("merge_unsynced", _merge)


def reduce_now(parameters: Iterable[Any]) -> None:
    """For the gradients that no trace has reduced. Every rank must call it."""
    for parameter in filter(is_unsynced, parameters):
        with lost_contact(), torch.no_grad():
            own = parameter.grad.redistribute(placements=parameter.placements).to_local().clone()
        parameter.grad = dtensor.wrap(own, parameter.device_mesh, parameter.placements, parameter.shape)


@functools.cache
def reduce_before_optimizers() -> None:
    register_optimizer_step_pre_hook(
        lambda optimizer, *_: reduce_now(each for group in optimizer.param_groups for each in group["params"])
    )
