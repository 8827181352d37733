"""Torch's operators as ops of a trace: one Thunder symbol for each overload."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.functional import IN_PLACE_RANDOM_OPS
from tracefit.compat.private import OpOverload
from tracefit.executors.rules.table import rules_for
from tracefit.executors.symbols import Operator
from tracefit.ir import Tensor

aten = torch.ops.aten

# In a functional trace a view and a copy mean the same, and `reshape` also works where a kernel's real strides are not
# those that its fake promised. Unlike `_unsafe_view` it shares the version counter, which is how a saved tensor that
# the caller overwrites is noticed.
RUN_AS = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}


def blank_like(tensor: torch.Tensor) -> torch.Tensor:
    """An uninitialised tensor with the same sizes and strides. Unlike `empty_like`, it keeps any gaps."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _on_new_tensor(random_op: Callable[..., Any], like: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return random_op(blank_like(like), *args, **kwargs)


def _copy(like: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return torch.empty_like(like).copy_(source, non_blocking)


def _scatter(view: OpOverload, base: torch.Tensor, source: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = base.clone()
    view(result, *args, **kwargs).copy_(source)
    return result


# Given a view, torch's own kernels for these copy the view's whole storage.
_COMPACT: dict[OpOverload, Callable[..., torch.Tensor]] = {
    aten.copy.default: _copy,
    aten.slice_scatter.default: functools.partial(_scatter, aten.slice.Tensor),
    aten.select_scatter.default: functools.partial(_scatter, aten.select.int),
    aten.diagonal_scatter.default: functools.partial(_scatter, aten.diagonal.default),
}

# Called through `torch.ops`, a small op takes twice as long as through these, which take the same arguments.
_BINDINGS: dict[OpOverload, Callable[..., Any]] = {
    **{getattr(aten, x).default: getattr(torch, x) for x in ("mm", "bmm", "addmm", "t", "unsqueeze", "reshape", "cat")},
    **{getattr(aten, x).default: getattr(torch, x) for x in ("neg", "rsqrt", "tanh", "sigmoid", "permute", "clone")},
    **{getattr(aten, x).Tensor: getattr(torch, x) for x in ("add", "sub", "mul", "div")},
    **{getattr(aten, x).Scalar: getattr(torch, x) for x in ("mul", "div")},
    aten.transpose.int: torch.transpose,
    aten.expand.default: torch.Tensor.expand,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.mean.dim: torch.mean,
    aten.sum.dim_IntList: torch.sum,
}


@functools.cache
def operator_for(overload: OpOverload) -> Operator:
    """The one `Operator` for a torch overload. `aten.add.Tensor` is called `aten_add_Tensor` in a trace."""
    runs = RUN_AS.get(overload, overload)
    function = _COMPACT.get(runs) or _BINDINGS.get(runs) or runs._op
    if overload.overloadpacket in IN_PLACE_RANDOM_OPS:
        function = functools.partial(_on_new_tensor, function)
    name = str(overload).removesuffix(".default").replace(".", "_")
    return Operator(name, function, rules=rules_for(overload), overload=overload)


def cast(tensor: Tensor, result: Tensor, tags: Iterable[object]) -> BoundSymbol:
    """An op that copies `tensor` into a contiguous `result`, with that result's dtype and device."""
    options = {"dtype": result.torch_dtype, "memory_format": torch.contiguous_format}
    options |= {} if result.torch_device == tensor.torch_device else {"device": result.torch_device}
    return operator_for(aten._to_copy.default).bind([tensor], result, tags, options)


# Ops whose result may overwrite an input, each with the name of the argument that says where to write.
WRITES_TO = {
    **dict.fromkeys((aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor), "out"),
    aten.addmm.default: "out",  # Only over the addend.
    **dict.fromkeys((aten.neg.default, aten.silu.default, aten.tanh.default, aten.sigmoid.default), "out"),
    **dict.fromkeys((aten.silu_backward.default, aten.threshold_backward.default), "grad_input"),
    **dict.fromkeys((aten.tanh_backward.default, aten.sigmoid_backward.default), "grad_input"),
}


@functools.cache
def writing_operator(overload: OpOverload) -> Operator:
    """The `out=` form of an overload in `WRITES_TO`. Its first argument is the tensor to write to."""
    name = WRITES_TO[overload]
    function = _BINDINGS.get(overload) or getattr(overload.overloadpacket, name)._op

    def write(target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return function(*args, **kwargs, **{name: target})

    pure = operator_for(overload)
    rules = pure.rules.through(lambda op: pure.bind(op.args[1:], op.output, kwargs=op.kwargs))
    return Operator(f"{pure.symbol.name}_into", write, rules=rules)
