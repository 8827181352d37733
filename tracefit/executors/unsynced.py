"""Gradients under `no_sync()`: each rank keeps its own, whole, until a later backward pass reduces them.

They are kept apart from `.grad`, which must have the parameter's dtype and placements.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Partial
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.symbols import Named, Operator
from tracefit.mesh.ranks import lost_contact


class Sync(Enum):
    """What a backward pass does with the parameters' gradients."""

    REDUCE = "reduces its gradients"
    KEEP = "is under no_sync()"
    MERGE = "reduces its gradients with those from under no_sync()"


class _Kept(NamedTuple):
    total: torch.Tensor
    dims: Sequence[int]  # Of the mesh, over which it is to be averaged.


class Unsynced:
    """One model's gradients from under `no_sync()`, by parameter."""

    def __init__(self) -> None:
        self._kept = WeakTensorKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._kept)

    def of(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        return self._kept[tensor].total if tensor is not None and tensor in self._kept else None

    def has_any(self, tensors: Iterable[torch.Tensor | None]) -> bool:
        return bool(self) and any(self.of(each) is not None for each in tensors)

    def keep(self, gradient: torch.Tensor, inputs: Any, index: int, dtype: torch.dtype, dims: Sequence[int]) -> None:
        if (total := self.of(inputs[index])) is None:
            self._kept[inputs[index]] = _Kept(
                gradient.to(dtype, copy=True, memory_format=torch.contiguous_format), dims
            )
        else:
            total.add_(gradient)

    def merge(self, gradient: torch.Tensor, inputs: Any, index: int, dtype: torch.dtype) -> torch.Tensor:
        """This rank's whole gradient since the last reduction."""
        kept = self._kept.pop(inputs[index], None)
        return gradient.to(dtype) if kept is None else kept.total.add_(gradient)

    def reduce_now(self, parameters: Iterable[Any]) -> None:
        """For those that the last backward pass did not use. Every rank must call it."""
        for parameter in parameters:
            (total, dims), mesh = self._kept.pop(parameter), parameter.device_mesh
            placements = [Partial() if dim in dims else each for dim, each in enumerate(parameter.placements)]
            partial = dtensor.wrap(total.div_(math.prod(map(mesh.size, dims))), mesh, placements, parameter.shape)
            with lost_contact():
                own = partial.redistribute(placements=parameter.placements).to_local()
            mean = dtensor.like(parameter, own.to(parameter.device, parameter.dtype, copy=True))
            if parameter.requires_grad:
                parameter.backward(mean)  # Through its hooks.
            else:
                parameter.grad = mean if parameter.grad is None else parameter.grad + mean

    def forget(self, parameter: torch.Tensor) -> None:
        self._kept.pop(parameter, None)

    def before_step(self, parameters: Iterable[torch.Tensor]) -> None:
        if self.has_any(parameters):
            raise TracefitError(
                "The gradients from under no_sync() have not been reduced, so this step would miss them. "
                "Run the last micro-batch's backward() outside no_sync()."
            )


STORE = Named("unsynced")  # The last argument of both ops, which stands for the model's `Unsynced`.
keep = Operator("keep_unsynced", lambda *args: args[-1].keep(*args[:-1]))
merge = Operator("merge_unsynced", lambda *args: args[-1].merge(*args[:-1]))
