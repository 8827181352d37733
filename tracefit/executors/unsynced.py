"""Gradients under `no_sync()`: each rank keeps its own, whole, until a later backward pass reduces them.

They are kept apart from `.grad`, which must have the parameter's dtype and placements.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.compat import dtensor, engine
from tracefit.errors import TracefitError
from tracefit.executors.symbols import Operator
from tracefit.ranks import lost_contact


class Sync(Enum):
    """What a backward pass does with the parameters' gradients."""

    REDUCE = "reduces its gradients"
    KEEP = "is under no_sync()"
    MERGE = "reduces its gradients with those from under no_sync()"


class _Kept(NamedTuple):
    total: torch.Tensor
    dims: Sequence[int]  # Of the mesh, over which it is to be averaged.


_kept = WeakTensorKeyDictionary()


def kept_for(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return _kept[tensor].total if _kept and tensor is not None and tensor in _kept else None


def any_kept(tensors: Iterable[torch.Tensor | None]) -> bool:
    return bool(_kept) and any(kept_for(each) is not None for each in tensors)


def _keep(gradient: torch.Tensor, inputs: Sequence[Any], index: int, dtype: torch.dtype, dims: Sequence[int]) -> None:
    if (total := kept_for(inputs[index])) is None:
        _kept[inputs[index]] = _Kept(gradient.to(dtype, copy=True, memory_format=torch.contiguous_format), dims)
    else:
        total.add_(gradient)


def _merge(gradient: torch.Tensor, inputs: Sequence[Any], index: int, dtype: torch.dtype) -> torch.Tensor:
    """This rank's whole gradient since the last reduction."""
    kept = _kept.pop(inputs[index], None)
    return gradient.to(dtype) if kept is None else kept.total.add_(gradient)


keep = Operator("keep_unsynced", _keep)
merge = Operator("merge_unsynced", _merge)


def reduce_now(parameters: Iterable[Any]) -> None:
    """For those that the last backward pass did not use. Every rank must call it."""
    for parameter in parameters:
        (total, dims), mesh = _kept.pop(parameter), parameter.device_mesh
        placements = [Partial() if dim in dims else each for dim, each in enumerate(parameter.placements)]
        partial = dtensor.wrap(total.div_(math.prod(map(mesh.size, dims))), mesh, placements, parameter.shape)
        with lost_contact():
            own = partial.redistribute(placements=parameter.placements).to_local()
        mean = dtensor.like(parameter, own.to(parameter.device, parameter.dtype, copy=True))
        if parameter.requires_grad:
            parameter.backward(mean)  # Through its hooks.
        else:
            parameter.grad = mean if parameter.grad is None else parameter.grad + mean


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_early_step)
    engine.on_zero_grad(lambda parameter: _kept.pop(parameter, None))


def _refuse_early_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if any_kept(each for group in optimizer.param_groups for each in group["params"]):
        raise TracefitError(
            "The gradients from under no_sync() have not been reduced, so this step would miss them. "
            "Run the last micro-batch's backward() outside no_sync()."
        )
