"""Gradients under `no_sync()`: each rank keeps its own, whole, until a later backward pass reduces them.

A `.grad` must have the parameter's dtype and placements. So between calls it is an `Unreduced` that holds the whole
gradient, and whatever drops or zeroes the one does the same to the other.
"""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial
from torch.utils.weak import WeakTensorKeyDictionary

from tracefit.compat import dtensor, optimizers, private
from tracefit.errors import TracefitError
from tracefit.executors.gradients import add_gradient
from tracefit.executors.symbols import Named, Operator
from tracefit.mesh.groups import lost_contact
from tracefit.trees import leaves_in, map_leaves

aten = torch.ops.aten
_NOT_REDUCED = (
    "The gradients from under no_sync() have not been reduced, so a step, or anything else that reads them, would miss "
    "the other ranks' part. Run the last micro-batch's backward() outside no_sync()."
)


class Sync(Enum):
    """What a backward pass does with the parameters' gradients."""

    REDUCE = "reduces its gradients"
    KEEP = "is under no_sync()"
    MERGE = "reduces its gradients with those from under no_sync()"


class Unreduced(torch.Tensor):
    """A parameter's `.grad` after a backward pass under `no_sync()`. Reading it before the reduction raises.

    It stands for the sum of the `reduced` shard from earlier passes, if there is one, and of this rank's `whole`
    gradient.
    """

    reduced: torch.Tensor | None = None
    whole: torch.Tensor | None = None
    parameter: Any
    __torch_function__ = private.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def __new__(cls, parameter: torch.Tensor) -> "Unreduced":
        self = torch.Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=parameter.dtype, device=parameter.device)
        self.parameter = weakref.ref(parameter)
        return self

    @property
    def data(self) -> torch.Tensor:
        """The tensor itself. Assigning to it replaces the reduced shard, and drops the whole gradient."""
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.reduced, self.whole = value, None

    def _as_shard(self) -> Any:
        """The shard that this tensor stands for when it has no whole part.

        Someone may still hold the tensor after the reduction, and it then stands for the parameter's `.grad`.
        """
        return self.parameter().grad if self.reduced is None else self.reduced

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __repr__(self) -> str:  # type: ignore[override]
        return "<unreduced: a gradient from under no_sync()>"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func is aten._foreach_zero_.default:
            for each in first:
                each.zero_()
            return None
        if all(each.whole is None for each in leaves_in(cls, args)):
            result = func(*map_leaves(cls, cls._as_shard, args), **kwargs)
            return first if isinstance(first, cls) and result is first._as_shard() else result
        is_scaled = func.overloadpacket in (aten.mul_, aten.div_) and not getattr(args[1], "ndim", 0) and not kwargs
        if not isinstance(first, cls) or not (is_scaled or func in (aten.zero_.default, aten.add_.Tensor)):
            raise TracefitError(_NOT_REDUCED)
        if first.reduced is None and not is_scaled:
            first.reduced = torch.zeros_like(first.parameter())
        if first.reduced is not None:
            func(first.reduced, *args[1:], **kwargs)
        if is_scaled:
            func(first.whole, args[1].full_tensor() if isinstance(args[1], DTensor) else args[1])
        elif func is aten.zero_.default:
            first.whole = None
        return first


class Unsynced:
    """One model's gradients from under `no_sync()`, by parameter. It has them only while it is `opened`."""

    def __init__(self) -> None:
        self._kept = WeakTensorKeyDictionary()
        self._left = WeakTensorKeyDictionary()  # Each `Unreduced` that is alive and has not been reduced, as a key.

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Take the whole gradients out of the parameters' `.grad` for the block, and put them back after it.

        It wraps a pass of the model, which sees each `.grad` as the earlier reductions have left it.
        """
        taken: dict[int, Unreduced] = {}
        for each in [*self._left]:
            if (parameter := each.parameter()) is not None and parameter.grad is each:
                optimizers.set_gradient(parameter, each.reduced)
                self._kept.update([] if each.whole is None else [(parameter, each.whole)])
                taken[id(parameter)], each.reduced, each.whole = each, None, None
                del self._left[each]
        try:
            yield
        finally:
            for parameter in [*self._kept]:
                each = taken[id(parameter)] if id(parameter) in taken else Unreduced(parameter)
                each.reduced, each.whole, self._left[each] = parameter.grad, self._kept.pop(parameter), None
                parameter.grad = each

    def __bool__(self) -> bool:
        return bool(self._kept)

    def of(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """The whole, unreduced gradient that is kept for this tensor, or None."""
        return self._kept[tensor] if tensor is not None and tensor in self._kept else None

    def has_any(self, tensors: Iterable[torch.Tensor | None]) -> bool:
        """Whether an unreduced gradient is kept for any of these tensors."""
        return bool(self) and any(self.of(each) is not None for each in tensors)

    def keep(self, gradient: torch.Tensor, inputs: Any, index: int, dtype: torch.dtype) -> None:
        """Add `gradient` to the one kept for the parameter `inputs[index]`. The first is copied, in `dtype`."""
        if (total := self.of(inputs[index])) is None:
            self._kept[inputs[index]] = gradient.to(dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            total.add_(gradient)

    def merge(self, gradient: torch.Tensor, inputs: Any, index: int, dtype: torch.dtype) -> torch.Tensor:
        """Return this rank's whole gradient since the last reduction: `gradient` plus the kept one, which it pops."""
        kept = self._kept.pop(inputs[index], None)
        return gradient.to(dtype) if kept is None else kept.add_(gradient)

    def reduce_now(self, parameter: Any, dims: Sequence[int], zeros: torch.Tensor) -> None:
        """Reduce the kept gradient of a parameter that the last backward pass did not use, and add it to `.grad`.

        The mean is over the dimensions `dims` of its mesh, and every rank must call this. `zeros` has the shape and the
        dtype in which the gradient is sent.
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
        """Drop the parameter's kept gradient, if it has one."""
        self._kept.pop(parameter, None)

    def before_step(self, parameters: Iterable[torch.Tensor]) -> None:
        """Raise if any of an optimizer's parameters has a gradient that has not been reduced."""
        if self._left:
            with self.opened():
                if self.has_any(parameters):
                    raise TracefitError(_NOT_REDUCED)


STORE = Named("unsynced")  # The last argument of both ops, which stands for the model's `Unsynced`.
keep = Operator("keep_unsynced", lambda *args: args[-1].keep(*args[:-1]))
merge = Operator("merge_unsynced", lambda *args: args[-1].merge(*args[:-1]))
