"""Compiling a function of tensors with Inductor alone, which has no public interface.

Through `torch.compile`, each call of a small kernel would spend longer in Dynamo's guards and AOTAutograd's wrappers
than on the GPU. What those would check is left to the caller: see `Compiled`.
"""

import functools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tracefit.compat.functional import without_callers_hooks
from tracefit.compat.symbolic import evaluated

_OPTIONS = {
    "emulate_precision_casts": True,  # Each op rounds as eager's does, so a value is the same in every kernel.
    # Timing kernels would allocate outside the plan, and let two ranks or two runs sum in different orders.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    # Values stay in registers, even where that computes one twice.
    "realize_reads_threshold": 64,
    "realize_acc_reads_threshold": 64,
    "realize_opcount_threshold": 150,
    "force_pointwise_cat": True,
    "comprehensive_padding": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "pattern_matcher": False,  # Its patterns are for products and attention, and take seconds to set up.
    "joint_graph_constant_folding": False,  # It would return an input itself for `x + zeros`.
    "compile_threads": 1,  # A pool of workers takes longer to start than these kernels to compile.
    "triton.cudagraphs": False,
    "cpp.dynamic_threads": True,
}
_ALLOCATION = re.compile(r"= empty_strided_\w+\((\(.*\)), torch\.(\w+)\)")


class TensorLayout(NamedTuple):
    """Sizes and strides are numbers, or expressions of symbols."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


class Compiled(NamedTuple):
    """`run` empties a list of the values of `symbols` and of the tensors, which must have the compiled layouts.

    It is right only for values of all symbols for which it `holds`. It `allocates` so many bytes, results included.
    """

    run: Callable[[list[Any]], Sequence[torch.Tensor]]
    symbols: tuple[str, ...]
    holds: Callable[[Mapping[str, int]], bool]
    allocates: Callable[[Mapping[str, int]], list[int]]


def compile_function(
    function: Callable[..., Sequence[torch.Tensor]],
    layouts: Sequence[TensorLayout],
    examples: Mapping[str, int],
    options: Mapping[str, Any],
) -> Compiled:
    """`function` takes the symbols' values as a dict, and then the tensors. It may write to those, but returns none."""
    from torch._inductor import compile_fx, config  # It takes seconds to import.

    shapes = ShapeEnv(duck_shape=False)
    fixed = {name: value for name, value in examples.items() if value < 2}
    sizes = {name: _new_size(shapes, name, value) for name, value in examples.items() if name not in fixed}
    inner_names = {name: str(size.node._expr) for name, size in sizes.items()}
    graphs: list[Any] = []

    def flat(*args: Any) -> Any:
        return tuple(function(fixed | dict(zip(sizes, args, strict=False)), *args[len(sizes) :]))

    def keep_inner(*args: Any, **kwargs: Any) -> Any:
        graphs.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return graphs[-1]

    with (
        without_callers_hooks(),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        config.patch(_OPTIONS | dict(options)),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        with FakeTensorMode(shape_env=shapes):
            inputs = [*sizes.values(), *(_blank(each, fixed | sizes) for each in layouts)]
        compile_fx.compile_fx(make_fx(flat, tracing_mode="symbolic")(*inputs), inputs, inner_compile=keep_inner)
    (graph,) = graphs
    guards = compile(shapes.produce_guards_expression([*sizes.values()]) or "True", "<guards>", "eval")
    buffers = [(layout, getattr(torch, dtype).itemsize) for layout, dtype in _ALLOCATION.findall(graph.source_code)]
    extents = [(compile(layout, "<buffer>", "eval"), width) for layout, width in buffers]

    def holds(values: Mapping[str, int]) -> bool:
        return all(values[name] == value for name, value in fixed.items()) and bool(
            shapes.evaluate_guards_expression(guards, [values[name] for name in sizes])  # type: ignore[arg-type]
        )

    def allocates(values: Mapping[str, int]) -> list[int]:
        scope = {"math": math} | {inner: values[name] for name, inner in inner_names.items()}
        return [width * _extent(*eval(layout, scope)) for layout, width in extents]

    return Compiled(graph.current_callable, tuple(sizes), holds, allocates)


def _new_size(shapes: ShapeEnv, name: str, example: int) -> Any:
    source = ConstantSource(name)
    return shapes.create_symintnode(
        shapes.create_symbol(example, source, DimDynamic.DYNAMIC), hint=example, source=source
    )


def _blank(layout: TensorLayout, values: Mapping[str, Any]) -> torch.Tensor:
    sizes, strides = ([evaluated(each, values) for each in part] for part in layout[:2])
    return torch.empty_strided(sizes, strides, dtype=layout.dtype, device=layout.device)


def _extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def logsumexp_in_one_pass(rows: torch.Tensor) -> torch.Tensor:
    """Inductor has this only as the target of a pattern, and only for Triton."""
    from torch._inductor.inductor_prims import prepare_softmax_online

    if rows.is_cpu:
        return rows.logsumexp(1)
    highest, total = prepare_softmax_online(rows, 1)
    return (highest + total.log())[:, 0]


def is_suspended() -> bool:
    """Whether the user has asked torch for no compiled code at present, as for debugging."""
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why nothing can be compiled for `device`. Only trying shows that: Triton also needs a C compiler and headers."""
    if torch._dynamo.config.disable:
        return "TORCH_COMPILE_DISABLE is set"
    try:
        layout = TensorLayout((8,), (1,), torch.float32, device)
        compiled = compile_function(lambda _, x: [x + 1], [layout], {}, {})
        with without_callers_hooks():
            compiled.run([torch.zeros(8, dtype=torch.float32, device=device)])
    except Exception as error:  # It differs by what is missing.
        return first_line(error)
    return None


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
