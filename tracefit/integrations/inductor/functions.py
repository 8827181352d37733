"""From a function of tensors to Inductor's code for it."""

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.source import ConstantSource
from torch._guards import SLoc
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tracefit.compat.collector import rare_collections
from tracefit.compat.functional import without_callers_hooks
from tracefit.compat.symbolic import evaluated
from tracefit.integrations.inductor.cache import Code, Shelf
from tracefit.integrations.inductor.threads import compiling_in_background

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
    "compile_threads": 1,  # No pool of processes: see `threads`.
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
    Its kernels compile in the background, and `finish` must have waited for them before it runs.
    """

    run: Callable[[list[Any]], Sequence[torch.Tensor]]
    symbols: tuple[str, ...]
    holds: Callable[[Mapping[str, int]], bool]
    allocates: Callable[[Mapping[str, int]], list[int]]
    finish: Callable[[], None]
    was_stored: bool  # An earlier process has compiled it to the end.


class _ShapeEnv(ShapeEnv):
    def _get_sloc(self, framework_loc: str | None = None) -> SLoc:
        """Finding the line behind a guard, which is only for logs, imports much of the compiler."""
        return SLoc(framework_loc or "a region", None)


def compile_function(
    function: Callable[..., Sequence[torch.Tensor]],
    layouts: Sequence[TensorLayout],
    examples: Mapping[str, int],
    options: Mapping[str, Any],
) -> Compiled:
    """`function` takes the symbols' values as a dict, and then the tensors. It may write to those, but returns none."""
    from torch._inductor import config

    shapes = _ShapeEnv(duck_shape=False)
    fixed = {name: value for name, value in examples.items() if value < 2}
    sizes = {name: _new_size(shapes, name, value) for name, value in examples.items() if name not in fixed}
    inner_names = {name: str(size.node._expr) for name, size in sizes.items()}

    def flat(*args: Any) -> Any:
        return tuple(function(fixed | dict(zip(sizes, args, strict=False)), *args[len(sizes) :]))

    def suits(guards: Any, values: Mapping[str, int]) -> bool:
        return bool(shapes.evaluate_guards_expression(guards, [values[name] for name in sizes]))

    def guards_so_far() -> str:
        return shapes.produce_guards_expression([*sizes.values()]) or "True"

    with _apart(), config.patch(_OPTIONS | dict(options)), compiling_in_background() as await_kernels:
        with FakeTensorMode(shape_env=shapes):
            inputs = [*sizes.values(), *(_blank(each, fixed | sizes) for each in layouts)]
        graph = make_fx(flat, tracing_mode="symbolic")(*inputs)
        facts = layouts, inner_names, fixed, guards_so_far()
        shelf = Shelf(graph, facts)
        code = next((each for each in shelf if suits(each.guards, examples)), None)
        if is_stored := code is not None:
            run = code.load()
        else:
            compiled = _through_inductor(graph, inputs)
            run, code = compiled.current_callable, Code.of(compiled, guards_so_far())
            unstored = [code] * (not compiled.constants)
    guards = compile(code.guards, "<guards>", "eval")
    buffers = [(layout, getattr(torch, dtype).itemsize) for layout, dtype in _ALLOCATION.findall(code.source)]
    extents = [(compile(layout, "<buffer>", "eval"), width) for layout, width in buffers]

    def holds(values: Mapping[str, int]) -> bool:
        return all(values[name] == value for name, value in fixed.items()) and suits(guards, values)

    def allocates(values: Mapping[str, int]) -> list[int]:
        scope = {"math": math} | {inner: values[name] for name, inner in inner_names.items()}
        return [width * _extent(*eval(layout, scope)) for layout, width in extents]

    def finish() -> None:
        with _apart():
            await_kernels()
        while not is_stored and unstored:
            shelf.add(unstored.pop())

    return Compiled(run, tuple(sizes), holds, allocates, finish, is_stored)


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """From the modes of the call during which it is compiled."""
    with (
        without_callers_hooks(),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        rare_collections(),
    ):
        yield


def _through_inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor import compile_fx, config  # It takes seconds to import.

    results = []

    def keep_inner(*args: Any, **kwargs: Any) -> Any:
        results.append(compile_fx.compile_fx_inner(*args, **kwargs))
        return results[-1]

    # Inductor's own cache would be written before the kernels are there.
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        compile_fx.compile_fx(graph, inputs, inner_compile=keep_inner)
    (result,) = results
    return result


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


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Gives a function that tells whether its arguments have the sizes, strides, dtypes and devices of these.

    It is Dynamo's own, which takes a tenth of the time of asking each tensor in Python.
    """
    if len({*map(id, tensors)}) < len(tensors):  # It rejects a tensor that comes twice.
        checks = [layout_check([each]) for each in tensors]
        return lambda *given: all(check(each) for check, each in zip(checks, given, strict=True))
    sizes: Any = [[*each.shape] for each in tensors]
    strides: Any = [[*each.stride()] for each in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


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
        if not compiled.was_stored:  # Else Triton may get ready in the background.
            compiled.finish()
            with without_callers_hooks():
                compiled.run([torch.zeros(8, dtype=torch.float32, device=device)])
    except Exception as error:  # It differs by what is missing.
        return first_line(error)
    return None


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
