"""The aten ops that can be written in Thunder's own symbols.

No rule may put a tensor's size into its arguments: where sizes are symbolic, the result must hold for all of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
import torch

from tracefit.compat.private import OpOverload

aten = torch.ops.aten
_SAME = (
    *("abs", "neg", "exp", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "sin", "cos", "tanh", "erf", "sigmoid"),
    *("relu", "silu", "gelu", "logical_not", "maximum", "minimum"),
)
_BINARY = ("mul", "div", "eq", "ne", "lt", "le", "gt", "ge")


def _add(left: Any, right: Any, alpha: Any = 1) -> Any:
    return ltorch.add(left, right) if alpha == 1 else ltorch.add(left, right, alpha=alpha)


def _sub(left: Any, right: Any, alpha: Any = 1) -> Any:
    return ltorch.sub(left, right) if alpha == 1 else ltorch.sub(left, right, alpha=alpha)


def _cast(tensor: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return ltorch.clone(tensor) if dtype is None or dtype == _dtype(tensor) else ltorch.to(tensor, dtype)


def _dtype(tensor: Any) -> torch.dtype:
    return ltorch.to_torch_dtype(tensor.dtype)


def _reduction(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, dim, keepdim=False, *, dtype=None: reduce(
        tensor, tuple(dim or ()) or None, keepdim, dtype=dtype
    )


def _slice(tensor: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    return ltorch.getitem(tensor, (*[slice(None)] * (dim % tensor.ndim), slice(start, end, step)))


def _slice_backward(gradient: Any, sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    if step != 1:
        return None
    first, last, _ = slice(start, end).indices(sizes[dim])
    padding = *[0, 0] * (gradient.ndim - 1 - dim % gradient.ndim), first, sizes[dim] - max(first, last)
    return ltorch.pad(gradient, padding)


def _in_float32(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a rule to compute 16-bit inputs in float32, so that it rounds only once, as torch's kernel does."""

    def widened(gradient: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if (dtype := _dtype(gradient)).itemsize >= 4:
            return rule(gradient, value, *args, **kwargs)
        wide = ltorch.to(gradient, torch.float32), ltorch.to(value, torch.float32)
        return ltorch.to(rule(*wide, *args, **kwargs), dtype)

    return widened


def _complement(tensor: Any) -> Any:
    return ltorch.add(ltorch.neg(tensor), 1)


def _silu_backward(gradient: Any, x: Any) -> Any:
    sigmoid = ltorch.sigmoid(x)
    return gradient * sigmoid * (x * _complement(sigmoid) + 1)


def _gelu_backward(gradient: Any, x: Any, *, approximate: str = "none") -> Any:
    if approximate == "none":
        density = ltorch.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return gradient * ((ltorch.erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * density)
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = ltorch.tanh((x + x * x * x * cubic) * scale)
    return gradient * ((tanh + 1) * 0.5 + x * _complement(tanh * tanh) * (x * x * (3 * cubic) + 1) * (0.5 * scale))


def _softmax_backward(gradient: Any, result: Any, dim: int, _: torch.dtype) -> Any:
    return result * (gradient - ltorch.sum(gradient * result, dim, True))


def _log_softmax_backward(gradient: Any, result: Any, dim: int, _: torch.dtype) -> Any:
    return gradient - ltorch.exp(result) * ltorch.sum(gradient, dim, True)


# A rule returns None for arguments that it does not cover.
RULES: dict[OpOverload, Callable[..., Any]] = {
    **{getattr(aten, name).default: getattr(ltorch, name) for name in _SAME},
    **{getattr(getattr(aten, name), kind): getattr(ltorch, name) for name in _BINARY for kind in ("Tensor", "Scalar")},
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), _add),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), _sub),
    aten.pow.Tensor_Scalar: ltorch.pow,
    aten.where.self: ltorch.where,
    aten.masked_fill.Scalar: ltorch.masked_fill,
    aten._to_copy.default: _cast,
    aten.clone.default: _cast,
    aten.cat.default: ltorch.cat,
    aten.sum.dim_IntList: _reduction(ltorch.sum),
    aten.mean.dim: _reduction(ltorch.mean),
    aten._softmax.default: lambda tensor, dim, _: ltorch.softmax(tensor, dim),
    aten._log_softmax.default: lambda tensor, dim, _: ltorch.log_softmax(tensor, dim),
    aten.slice_backward.default: _slice_backward,
    aten.silu_backward.default: _in_float32(_silu_backward),
    aten.gelu_backward.default: _in_float32(_gelu_backward),
    aten.tanh_backward.default: _in_float32(lambda gradient, y: gradient * _complement(y * y)),
    aten.sigmoid_backward.default: _in_float32(lambda gradient, y: gradient * _complement(y) * y),
    aten.threshold_backward.default: lambda gradient, x, least: ltorch.masked_fill(gradient, ltorch.le(x, least), 0),
    aten._softmax_backward_data.default: _in_float32(_softmax_backward),
    aten._log_softmax_backward_data.default: _in_float32(_log_softmax_backward),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), lambda x, sizes: ltorch.reshape(x, tuple(sizes))),
    aten.expand.default: lambda tensor, sizes, implicit=False: ltorch.expand(tensor, tuple(sizes)),
    aten.permute.default: lambda tensor, dims: ltorch.permute(tensor, tuple(dims)),
    aten.transpose.int: ltorch.transpose,
    aten.unsqueeze.default: ltorch.unsqueeze,
    aten.slice.Tensor: _slice,
}

# The symbols that an executor can be asked for, beside the primitives that these are made of.
SYMBOLS = frozenset(
    getattr(ltorch, name).id
    for name in (*_SAME, *_BINARY, "add", "sub", "pow", "where", "masked_fill", "to", "clone", "cat", "sum", "mean")
)
