"""Gradients under `no_sync()`: each rank keeps its own, whole, until a later backward pass reduces them.

They are kept apart from `.grad`, which must have the parameter's dtype and placements.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any

import torch
from torch.distributed.tensor import Partial
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.compat import dtensor
from tracefit.errors import TracefitError
from tracefit.executors.gradients import add_gradient
from tracefit.executors.symbols import Named, Operator
from tracefit.mesh.groups import lost_contact


class Sync(Enum):
    """What a backward pass does with the parameters' gradients."""

    REDUCE = "reduces its gradients"
    KEEP = "is under no_sync()"
    MERGE = "reduces its gradients with those from under no_sync()"


class Unsynced:
    """One model's gradients from under `no_sync()`, by parameter."""

    def __init__(self) -> None:
        self._kept = WeakTensorKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._kept)

    def of(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        return self._kept[tensor] if tensor is not None and tensor in self._kept else None

    def has_any(self, tensors: Iterable[torch.Tensor | None]) -> bool:
        return bool(self) and any(self.of(each) is not None for each in tensors)

    def keep(self, gradient: torch.Tensor, inputs: Any, index: int, dtype: torch.dtype) -> None:
        if (total := self.of(inputs[index])) is None:
            self._kept[inputs[index]] = gradient.to(dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            total.add_(gradient)

    def merge(self, gradient: torch.Tensor, inputs: Any, index: int, dtype: torch.dtype) -> torch.Tensor:
        """This rank's whole gradient since the last reduction."""
        kept = self._kept.pop(inputs[index], None)
        return gradient.to(dtype) if kept is None else kept.add_(gradient)

    def reduce_now(self, parameter: Any, dims: Sequence[int], zeros: torch.Tensor) -> None:
        """For one that the last backward pass did not use, over these dimensions of its mesh. Every rank must call it.

        `zeros` has the shape and the dtype that it travels in.
        """
        mesh, kept = parameter.device_mesh, self._kept.pop(parameter, None)
        dims = [dim for dim in dims if mesh.size(dim) > 1]
        placements = [Partial() if dim in dims else each for dim, each in enumerate(parameter.placements)]
        total = zeros.clone() if kept is None else kept.to(zeros.dtype)
        partial = dtensor.wrap(total.div_(math.prod(map(mesh.size, dims))), mesh, placements, parameter.shape)
        with lost_contact():
            own = partial.redistribute(placements=parameter.placements).to_local()
        add_gradient(parameter, own)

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
