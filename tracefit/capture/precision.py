"""Mixed precision by `param_dtype`: a traced model sees its parameters and its arguments in that dtype."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from tracefit.compat.private import tree_leaves, tree_map
from tracefit.errors import TracefitError
from tracefit.executors.quantized.formats import as_weight
from tracefit.integrations import quantized

# Their kernels want weights in the dtype of the running statistics.
_NORMS = (nn.modules.batchnorm._BatchNorm, nn.modules.instancenorm._InstanceNorm)

_MATMULS = {
    *(F.linear, F.bilinear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.prelu, F.multi_head_attention_forward, F.scaled_dot_product_attention, torch.einsum, torch.Tensor.__matmul__),
    *(getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("mm", "bmm", "matmul", "addmm", "baddbmm")),
    *(torch.gru_cell, torch.lstm_cell),
}
_NORMALISING = {F.layer_norm, F.group_norm, F.batch_norm, F.instance_norm}


def _can_be_cast(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def computed_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[int, torch.dtype]:
    """Map the id of each parameter that is cast to `dtype`.

    Only floating-point parameters of more than one byte are cast. bitsandbytes' weights, and the parameters of norms
    that have running statistics, are not.
    """
    if dtype is None:
        return {}
    norms = (each for each in model.modules() if isinstance(each, _NORMS) and each.running_mean is not None)
    exempt = {id(parameter) for each in norms for parameter in each.parameters()}
    exempt |= {id(each) for each in model.parameters() if quantized.is_packed(each)}
    return {id(each): dtype for each in model.parameters() if _can_be_cast(as_weight(each)) and id(each) not in exempt}


def cast_all(tree: Any, dtype: torch.dtype | None) -> Any:
    """Cast the floating-point tensors in `tree` to `dtype`, apart from those with one-byte elements.

    A container is copied only if something in it changes, since the model may write to it.
    """
    if dtype is None or not any(_can_be_cast(each) and each.dtype != dtype for each in tree_leaves(tree)):
        return tree
    return tree_map(lambda each: each.to(dtype) if _can_be_cast(each) else each, tree)


@contextlib.contextmanager
def cast_arguments(args: Any, kwargs: Any, dtype: torch.dtype | None) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Yield a call's arguments cast to `dtype`. Afterwards, raise if the block has written to one that is a copy."""
    given = [*args, *kwargs.values()]
    cast = [cast_all(each, dtype) for each in given]
    copies = [new for old, new in zip(given, cast, strict=True) if new is not old]

    def contents() -> list[tuple[int, int | None]]:
        return [(id(each), getattr(each, "_version", None)) for each in tree_leaves(copies)]

    before = contents()
    yield cast[: len(args)], dict(zip(kwargs, cast[len(args) :], strict=True))
    if contents() != before:
        raise TracefitError(f"It writes to an argument of which it has only a copy in {dtype}. Pass it in that dtype.")


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


class _MatchWeights(TorchFunctionMode):
    """Casts the operands of matmuls, convolutions and norms whose dtypes differ, so that their kernels accept them.

    A float32 buffer or constant widens the activations that it meets, and the next layer would otherwise fail.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = []
        if func in _MATMULS or func in _NORMALISING:
            operands = args[:3] if func is F.scaled_dot_product_attention else (args, kwargs)
            tensors = list(filter(_can_be_cast, tree_leaves(operands)))
        dtypes = {each.dtype for each in tensors}
        if len(dtypes) > 1 and not torch.is_autocast_enabled(tensors[0].device.type):
            if func in _NORMALISING:  # Their kernels take float32 weights with any input.
                dtype = tensors[0].dtype if tensors[1].dtype == torch.float32 else tensors[1].dtype
                args = cast_all(args[0], dtype), *args[1:]
            else:  # Narrowing anything but a layer's input could cost a buffer its precision.
                has_weight = func is not torch.einsum and any(map(_is_weight, tensors))
                dtype = self._dtype if has_weight else functools.reduce(torch.promote_types, dtypes)
                args, kwargs = cast_all((args, kwargs), dtype)
        return func(*args, **kwargs)


def matching_weights(dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    """In this block, matmuls and norms accept operands of mixed dtypes. It does nothing if `dtype` is None."""
    return contextlib.nullcontext() if dtype is None else _MatchWeights(dtype)
