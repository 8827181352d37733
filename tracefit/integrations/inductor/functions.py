"""Tracing a function of tensors, and compiling it with Inductor for symbolic sizes."""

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
from tracefit.integrations.inductor.cache import Code, GraphCache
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
    "pattern_matcher": False,  # Its patterns are for matmuls and attention, and take seconds to set up.
    "joint_graph_constant_folding": False,  # It would return an input itself for `x + zeros`.
    "compile_threads": 1,  # No pool of processes: see `threads`.
    "triton.cudagraphs": False,
    "cpp.dynamic_threads": True,
}
_ALLOCATION = re.compile(r"= empty_strided_\w+\((\(.*\)), torch\.(\w+)\)")


class TensorLayout(NamedTuple):
    """The metadata of an input tensor. Its sizes and strides are ints or sympy expressions."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


class Compiled(NamedTuple):
    """A function that Inductor has compiled, and the conditions under which it may be called.

    `run` takes one list, which it empties: the values of `symbols`, then the tensors, which must have the compiled
    layouts. It is correct only if `holds` is true for the values of all symbols. For such values, `allocates` returns
    the bytes of each buffer that it allocates, results included. The kernels compile in the background, so call
    `finish` to wait for them before the first `run`.
    """

    run: Callable[[list[Any]], Sequence[torch.Tensor]]
    symbols: tuple[str, ...]
    holds: Callable[[Mapping[str, int]], bool]
    allocates: Callable[[Mapping[str, int]], list[int]]
    finish: Callable[[], None]
    was_stored: bool  # An earlier process has compiled it to the end.


class _ShapeEnv(ShapeEnv):
    """A `ShapeEnv` that does not look up the source line of each guard."""

    def _get_sloc(self, framework_loc: str | None = None) -> SLoc:
        """Return a fixed location. Finding the real one, which is only for logs, imports much of the compiler."""
        return SLoc(framework_loc or "a region", None)


def compile_function(
    function: Callable[..., Sequence[torch.Tensor]],
    layouts: Sequence[TensorLayout],
    examples: Mapping[str, int],
    options: Mapping[str, Any],
) -> Compiled:
    """Compile `function` for tensors of these `layouts`, or load its code from the disk cache.

    `function` takes the symbols' values as a dict, and then the tensors. It may write to those tensors, but must not
    return any of them. `examples` has a value for each symbol, and a symbol whose example is below 2 is specialized to
    it. `options` override Inductor's settings.
    """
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

    with _isolated(), config.patch(_OPTIONS | dict(options)), compiling_in_background() as await_kernels:
        with FakeTensorMode(shape_env=shapes):
            inputs = [*sizes.values(), *(_empty_tensor(each, fixed | sizes) for each in layouts)]
        graph = make_fx(flat, tracing_mode="symbolic")(*inputs)
        facts = layouts, inner_names, fixed, guards_so_far()
        cache = GraphCache(graph, facts)
        code = next((each for each in cache if suits(each.guards, examples)), None)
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
        with _isolated():
            await_kernels()
        while not is_stored and unstored:
            cache.add(unstored.pop())

    return Compiled(run, tuple(sizes), holds, allocates, finish, is_stored)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Isolate the block from the modes, hooks, autocast and grad state of the call that triggered the compile."""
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


def _empty_tensor(layout: TensorLayout, values: Mapping[str, Any]) -> torch.Tensor:
    sizes, strides = ([evaluated(each, values) for each in part] for part in layout[:2])
    return torch.empty_strided(sizes, strides, dtype=layout.dtype, device=layout.device)


def _extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def logsumexp_in_one_pass(rows: torch.Tensor) -> torch.Tensor:
    """Compute each row's log-sum-exp, on a GPU with Inductor's online softmax, which reads the row only once.

    Inductor otherwise uses that only as the target of a pattern, and has it only for Triton.
    """
    from torch._inductor.inductor_prims import prepare_softmax_online

    if rows.is_cpu:
        return rows.logsumexp(1)
    highest, total = prepare_softmax_online(rows, 1)
    return (highest + total.log())[:, 0]


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a function that tells whether its arguments have the sizes, strides, dtypes and devices of `tensors`.

    It is Dynamo's own guard, which takes a tenth of the time of asking each tensor in Python.
    """
    if len({*map(id, tensors)}) < len(tensors):  # It rejects a tensor that comes twice.
        checks = [layout_check([each]) for each in tensors]
        return lambda *given: all(check(each) for check, each in zip(checks, given, strict=True))
    sizes: Any = [[*each.shape] for each in tensors]
    strides: Any = [[*each.stride()] for each in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def is_suspended() -> bool:
    """Whether `torch.compiler.set_stance("force_eager")` has turned compiled code off, as for debugging."""
    return torch._dynamo.eval_frame._stance.stance == "force_eager"


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Return the reason why nothing can be compiled for `device`, or None if compiling works.

    Only a test compile shows that, since Triton also needs a C compiler and headers.
    """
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
    """Return the error's type and the first line of its message, shortened to 300 characters."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
