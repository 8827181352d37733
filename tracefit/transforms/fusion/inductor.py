"""Compiling regions of aten ops directly with Inductor."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol
from thunder.executors.torch_compile import torch_compile_ex

from tracefit.compat.generated import function_of
from tracefit.compat.symbolic import evaluated
from tracefit.executors import sizes as arithmetic
from tracefit.executors.kernel import Kernel
from tracefit.executors.rules.base import Fusion, Rules, Sizes, rules_of, tensors_of
from tracefit.executors.symbols import Operator
from tracefit.integrations.inductor import TensorLayout
from tracefit.ir import Region, Tensor, Value, make_trace, normal
from tracefit.ir.free import del_last_used
from tracefit.transforms.fusion.fuser import Fuser, fused_time, new_bytes, unfused_bytes

_MANY_RESULTS, _MOST_PARTS, _MOST_CALLS = 2**16, 2**22, 64


class Inductor(Fuser):
    """The fuser that compiles each region with Inductor, without the guards and wrappers of `torch.compile`."""

    keeps_in_registers = True

    def __init__(self) -> None:
        super().__init__()
        self._runners: dict[str, _Runner] = {}

    def __str__(self) -> str:
        return "torchcompile"

    def prepare(self, traces: Iterable[tuple[Sequence[BoundSymbol], Sizes]]) -> bool:
        wanted = dict.fromkeys((op.sym.name, sizes) for ops, sizes in traces for op in ops)
        started = [self._runners[name].prepare(sizes) for name, sizes in wanted if name in self._runners]
        grown = [finish() for finish in started]
        return any(grown)

    def _define(self, region: Region, number: int) -> Operator:
        name = f"TorchCompile{number}"
        runner = self._runners[name] = _Runner(name, region)
        rules = Rules(fused_time, lambda op, sizes: runner.scratch(sizes))
        return Operator(name, runner, rules=rules, compiled=torch_compile_ex)


class _Runner:
    """The callable behind a fused op. It runs any region that has the same signature as the one that it is given."""

    def __init__(self, name: str, region: Region) -> None:
        self._region, self._count = region, len(region.symbols)
        # A GPU's kernel is split where it writes to a tensor of another shape than it computes in.
        like = region.outputs[region.overwrites[0][0]] if region.overwrites else None
        self._kernel_inputs = [_in_shape(each, like) for each in region.inputs]
        symbols = [each.name for each in region.symbols]
        self._kernel = Kernel(name, self._compute, symbols, [each.sizes for each in self._kernel_inputs])
        self._scratch: tuple[Sizes | None, int] = None, 0
        self._shapes = functools.lru_cache(_MOST_CALLS)(self._find_shapes)

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        region, values, inputs = self._region, args[: self._count], args[self._count :]
        if not region.overwrites:
            return self._kernel(values, inputs)
        kernel_inputs, (shapes, result_shapes) = [*inputs], self._shapes(values)
        for at, shape in shapes:
            kernel_inputs[at] = inputs[at].reshape(shape)
        results = [*self._kernel(values, kernel_inputs)]
        for (output, source), shape in zip(region.overwrites, result_shapes, strict=True):
            results.insert(output, kernel_inputs[source] if shape is None else kernel_inputs[source].reshape(shape))
        return results

    def _find_shapes(self, values: tuple[int, ...]) -> tuple[list[tuple[int, Any]], list[Any]]:
        """The shapes to which inputs are reshaped for the kernel, by position, and those of the in-place results."""
        region, known = self._region, {x.name: value for x, value in zip(self._region.symbols, values, strict=True)}

        def shape(old: Tensor, new: Tensor) -> list[int] | None:
            return None if old.sizes == new.sizes else [evaluated(each, known) for each in new.sizes]

        inputs = [(at, own) for at, own in enumerate(map(shape, region.inputs, self._kernel_inputs)) if own is not None]
        return inputs, [shape(self._kernel_inputs[source], region.outputs[at]) for at, source in region.overwrites]

    @functools.cached_property
    def _body(self) -> Callable[..., Any]:
        region = self._region
        symbols = {each.name: each for each in region.symbols}
        values = {x.name: x for op in region.ops for x in op.flat_proxy_args if isinstance(x, Value)}
        numbers = [
            arithmetic.evaluate(x.expression, symbols, name, ()) for name, x in values.items() if name not in symbols
        ]
        args = [*region.symbols, *region.inputs]
        trace = make_trace("region", "tracefit's fuse", args, [*numbers, *region.ops], tuple(region.outputs))
        return function_of(del_last_used(trace))

    def _compute(self, values: Mapping[str, Any], *inputs: torch.Tensor) -> list[torch.Tensor]:
        region, targets = self._region, dict(self._region.overwrites)
        given = map(functools.partial(_reshaped, values), inputs, self._kernel_inputs, region.inputs)
        results = self._body(*(values[each.name] for each in region.symbols), *given)
        for output, source in targets.items():
            inputs[source].copy_(results[output].reshape(inputs[source].shape))
        return [_laid_out(x, region.outputs[at].memory_order()) for at, x in enumerate(results) if at not in targets]

    def prepare(self, sizes: Sizes) -> Callable[[], bool]:
        """Start compiling for these sizes, and return a function that waits for the compiler.

        That function returns whether the compiled code needs more bytes than was assumed.
        """
        assumed = self.scratch(sizes)
        examples = [TensorLayout(x.shape, x.strides, x.torch_dtype, x.torch_device) for x in self._kernel_inputs]
        await_kernel = self._kernel.prepare(sizes.symbols, examples)

        def finish() -> bool:
            await_kernel()
            self._scratch = None, 0
            return self.scratch(sizes) > assumed

        return finish

    def scratch(self, sizes: Sizes) -> int:
        """The kernel's temporary bytes: an estimate for its reductions, or its compiled code's buffers if larger."""
        if self._scratch[0] is not sizes:
            region, made = self._region, self._kernel.allocations(sizes.symbols)
            found = sum(map(sizes.rounded, made or ())) - new_bytes(region, sizes)
            found = unfused_bytes(region, sizes) if self._kernel.has_failed else found
            self._scratch = sizes, max(found, sum(_sums_bytes(op, sizes) for op in region.ops))
        return self._scratch[1]


def _in_shape(tensor: Tensor, like: Tensor | None) -> Tensor:
    if like is None or not tensor.is_contiguous() or normal(math.prod(tensor.sizes) - math.prod(like.sizes)) != 0:
        return tensor
    return Tensor(tensor.name, like.sizes, like.shape, tensor.torch_dtype, tensor.torch_device)


def _reshaped(values: Mapping[str, Any], tensor: torch.Tensor, old: Tensor, new: Tensor) -> torch.Tensor:
    return tensor if old.sizes == new.sizes else tensor.reshape([evaluated(each, values) for each in new.sizes])


def _laid_out(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """The tensor with its dimensions in this memory order, copied if they are not so already.

    Later ops rely on the aten op's strides. A permuted view as the result would cost a buffer and a copy.
    """
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _sums_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    """The bytes of a reduction's temporaries, in float32 or wider: statistics by row, or a long sum's partial sums."""
    fusion = rules_of(op).fusion
    if fusion not in (Fusion.REDUCING, Fusion.ROWWISE):
        return 0
    source = tensors_of(op)[0]
    elements, width = sizes.elements(source), max(4, source.torch_dtype.itemsize)
    if fusion is Fusion.ROWWISE:
        counts = [elements // max(1, *sizes.shape(source)[-1:])] * 2
        counts += (sizes.elements(each) for each in op.flat_proxy_outs[1:] if each.ndim < source.ndim)
    else:
        counts = [sizes.elements(op.output)]
    return sum(sizes.rounded(width * each * _parts(elements // max(1, each), each, sizes)) for each in counts)


def _parts(length: int, results: int, sizes: Sizes) -> int:
    """The number of partial sums for each result. To fill a GPU, Inductor splits long sums that have few results."""
    return 1 if sizes.is_cpu or results >= _MANY_RESULTS else 1 + min(length // 64, _MOST_PARTS // results)
