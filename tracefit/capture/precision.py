"""`param_dtype`: while a call is traced, the model sees its parameters and its arguments in that dtype."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

# Their kernels want weights in the dtype of the running statistics.
_NORMS = (nn.modules.batchnorm._BatchNorm, nn.modules.instancenorm._InstanceNorm)

_OF_ONE_DTYPE = {
    *(F.linear, F.bilinear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.mm, torch.bmm, torch.matmul, torch.addmm, torch.baddbmm, torch.einsum, F.prelu),
    *(torch.Tensor.mm, torch.Tensor.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.baddbmm),
    F.multi_head_attention_forward,
}
_OF_THE_WEIGHTS_DTYPE = {F.layer_norm, F.group_norm}


def _can_be_cast(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def computed_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[int, torch.dtype]:
    """By the id of each parameter that is cast."""
    if dtype is None:
        return {}
    norms = (each for each in model.modules() if isinstance(each, _NORMS) and each.running_mean is not None)
    exempt = {id(parameter) for each in norms for parameter in each.parameters()}
    return {id(each): dtype for each in model.parameters() if _can_be_cast(each) and id(each) not in exempt}


def cast_all(tree: Any, dtype: torch.dtype | None) -> Any:
    """A container is copied only if something in it changes, since the model may write to it."""
    if dtype is None or not any(_can_be_cast(each) and each.dtype != dtype for each in tree_leaves(tree)):
        return tree
    return tree_map(lambda each: each.to(dtype) if _can_be_cast(each) else each, tree)


class _MatchWeights(TorchFunctionMode):
    """A float32 buffer or constant widens the activations that it meets, and the next layer would then fail."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OF_ONE_DTYPE or func in _OF_THE_WEIGHTS_DTYPE:
            tensors = list(filter(_can_be_cast, tree_leaves((args, kwargs))))
            deciding = tensors if func in _OF_ONE_DTYPE else tensors[1:]
            if any(each.dtype == self._dtype and not torch.is_autocast_enabled(each.device.type) for each in deciding):
                args, kwargs = cast_all((args, kwargs), self._dtype)
        return func(*args, **kwargs)


def matching_weights(dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if dtype is None else _MatchWeights(dtype)
