"""An output projection and any function of each row of its logits, such as a log-probability, a few rows at a time.

The backward pass makes each chunk of logits again, and autograd turns it into its gradient.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.functional import without_callers_hooks
from tracefit.executors import loss
from tracefit.executors.cross_entropy import summed_dtype
from tracefit.executors.kernel import Kernel
from tracefit.executors.loss import Chunking, Gradients, shape_of, spans
from tracefit.executors.meter import Meter
from tracefit.executors.rules import dimensions
from tracefit.executors.rules.base import Dimensions, Rules, Sizes, Time, Trait, kernel_time
from tracefit.executors.rules.products import product_time
from tracefit.executors.symbols import Named, Operator

_ROWS = sympy.Symbol("rows", integer=True, positive=True)
_LEAST_SLICED = 2**14


class Ref(NamedTuple):
    """In a formula: the logits, or by its index an extra tensor, a tensor with a row for each, or an earlier step."""

    kind: str
    at: int = 0


class Step(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Formula(Named):
    """Each of its `results` has two dimensions, the first for the rows. A bias is the first of the extras."""

    def __init__(self, name: str, has_bias: bool, steps: Sequence[Step], results: Sequence[Ref]) -> None:
        super().__init__(name)
        self.has_bias, self._steps, self._results = has_bias, tuple(steps), tuple(results)
        self._kernels: dict[Hashable, Kernel] = {}
        self.metered = functools.lru_cache(256)(self._metered)

    def _values(self, chunk: torch.Tensor, extras: Sequence[Any], by_row: Sequence[Any]) -> list[torch.Tensor]:
        known: dict[str, Any] = {"logits": [chunk], "extra": extras, "row": by_row, "step": []}
        for op, args, kwargs in self._steps:
            known["step"].append(op(*(known[x.kind][x.at] if isinstance(x, Ref) else x for x in args), **kwargs))
        return [known[each.kind][each.at] for each in self._results]

    def _run(self, shape: "_Call", chunk: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """`tensors` are the extras, those by row, and the results' gradients. With those it overwrites the chunk."""
        count = len(shape.wanted)
        if not shape.given:
            return self._values(chunk, tensors[: shape.extras], tensors[shape.extras : count])
        with torch.enable_grad():
            source = chunk.detach().requires_grad_()
            leaves = [x.detach().requires_grad_(wants) for x, wants in zip(tensors, shape.wanted, strict=False)]
            values = self._values(source, leaves[: shape.extras], leaves[shape.extras :])
        sources = [source, *(each for each in leaves if each.requires_grad)]
        values = [values[at] for at in shape.given]
        gradient, *others = torch.autograd.grad(values, sources, tensors[count:], materialize_grads=True)
        chunk.copy_(gradient)
        return others

    def __call__(self, shape: "_Call", is_fused: bool, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        if not is_fused:
            return self._run(shape, *tensors)
        if shape not in self._kernels:
            sizes = [x.shape if 0 < at <= shape.extras else (_ROWS, x.size(1)) for at, x in enumerate(tensors)]
            self._kernels[shape] = Kernel(
                "the log-probabilities",
                lambda _, *tensors: self._run(shape, *tensors),
                [_ROWS.name],
                sizes,
                options={"split_reductions": False},
            )
        return self._kernels[shape]((len(tensors[0]),), tensors)

    def _metered(self, shape: "_Call", blanks: tuple[tuple[tuple[int, ...], torch.dtype], ...]) -> Meter:
        with without_callers_hooks(), torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            tensors = [torch.empty(sizes, dtype=dtype, device="meta") for sizes, dtype in blanks]
            with Meter(lambda tensor: -(-tensor.nbytes // 512) * 512) as meter:
                self._run(shape, *tensors)
        return meter


class _Call(NamedTuple):
    extras: int
    wanted: tuple[bool, ...]  # For the extras, and the tensors by row.
    given: tuple[int, ...]  # The results that have a gradient.

    @staticmethod
    def of(formula: Formula, extras: Sequence[Any], wanted: Sequence[bool], gradients: Sequence[Any]) -> "_Call":
        own = (wants and at >= formula.has_bias for at, wants in enumerate(wanted[2:]))
        return _Call(len(extras), tuple(own), tuple(at for at, each in enumerate(gradients) if each is not None))


def _slice_rows(rows: int, classes: int, is_fused: bool) -> int:
    """The steps make float32 tensors, so a large chunk is treated in slices."""
    return max(1, rows if rows * classes < _LEAST_SLICED else -(-rows // (4 if is_fused else 8)))


def in_chunks(
    formula: Formula,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    extras: Sequence[torch.Tensor],
    by_row: Sequence[torch.Tensor],
    gradients: Sequence[torch.Tensor | None],
    wanted: Sequence[bool],
    *,
    most_rows: int | None = None,
    is_fused: bool = False,
) -> tuple[list[torch.Tensor], Gradients]:
    """The formula's results or, given their `gradients`, the `wanted` ones of the four arguments before those."""
    (rows, width), call = hidden.shape, _Call.of(formula, extras, wanted, gradients)
    step = Chunking(most_rows).rows_for(rows, width, hidden.is_cpu)
    rowwise, first_by_row = [*by_row, *(each for each in gradients if each is not None)], 2 + len(extras)
    totals: Gradients = [None] * len(wanted)
    for at, each in enumerate((hidden, weight, *extras, *by_row)):
        if wanted[at] and (at == 0 or at >= first_by_row):
            totals[at] = each.new_empty(each.shape)
        elif wanted[at]:
            totals[at] = (torch.empty_like if at == 1 and rows else torch.zeros_like)(
                each, dtype=summed_dtype(each.dtype)
            )
    results: list[torch.Tensor] = []

    def run(chunk: torch.Tensor, part: slice) -> None:
        made = formula(call, is_fused, chunk, *extras, *(each[part] for each in rowwise))
        if not gradients:
            results.extend(each.new_empty(rows, each.size(1)) for each in made[len(results) :])
            for result, each in zip(results, made, strict=True):
                result[part] = each
            return
        for at, each in zip((2 + at for at, wants in enumerate(call.wanted) if wants), made, strict=True):
            total: Any = totals[at]
            total.add_(each) if at < first_by_row else total[part].copy_(each)
        if formula.has_bias and totals[2] is not None:
            totals[2].add_(chunk.sum(0, dtype=totals[2].dtype))

    for part in [*spans(rows, step)] or [slice(0, 0)]:
        inputs = hidden[part]
        chunk = torch.addmm(extras[0], inputs, weight) if formula.has_bias else torch.mm(inputs, weight)
        for own in [*spans(len(chunk), _slice_rows(len(chunk), chunk.size(1), is_fused))] or [part]:
            run(chunk[own], slice(part.start + own.start, part.start + own.stop))
        if totals[0] is not None:
            torch.mm(chunk, weight.T, out=totals[0][part])
        if totals[1] is not None:
            loss.add_product(totals[1], inputs, chunk, is_first=part.start == 0)
        del chunk
    return results, totals


def _one_slice(op: BoundSymbol, sizes: Sizes) -> tuple[int, Meter]:
    """Its rows, and what the unfused steps take. Fused ones store no more."""
    formula, hidden, _, extras, by_row, gradients, wanted = op.args
    shape = shape_of(op, sizes)
    rows = _slice_rows(shape.step, shape.classes, op.kwargs.get("is_fused", False))
    blanks = [((rows, shape.classes), hidden.torch_dtype), *((tuple(sizes.shape(x)), x.torch_dtype) for x in extras)]
    blanks += (((rows, sizes.shape(x)[1]), x.torch_dtype) for x in (*by_row, *gradients) if x is not None)
    return rows, formula.metered(_Call.of(formula, extras, wanted, gradients), tuple(blanks))


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    shape, (rows, meter), narrow = shape_of(op, sizes), _one_slice(op, sizes), op.args[1].torch_dtype.itemsize
    in_kernels = 2 * sizes.rounded(rows * shape.classes * max(4, narrow))
    beside = max(meter.peak + in_kernels, loss.products_scratch(op, sizes))
    return sizes.rounded(shape.step * shape.classes * narrow) + beside


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    dtype, wanted, profile = op.args[1].torch_dtype, op.args[6], sizes.profile
    (rows, width, classes, step, _), (count, meter) = shape_of(op, sizes), _one_slice(op, sizes)
    logits = step * classes * dtype.itemsize

    def product(itemsize: int) -> Time:
        flops, moved = 2 * step * width * classes, logits + width * classes * itemsize
        return product_time(profile, flops, moved, dtype, classes % 8 == 0)

    if op.kwargs.get("is_fused"):
        steps = kernel_time(profile, 1.2 * (4 if any(wanted) else 2) * logits, launches=8 * step / count)
    else:
        steps = kernel_time(profile, meter.moved * step / count, launches=meter.ops * step / count)
    chunk = steps.then(product(dtype.itemsize), 1 + wanted[0]).then(
        product(2 * summed_dtype(dtype).itemsize), wanted[1]
    )
    return kernel_time(profile, 0, launches=5).then(chunk, -(-rows // max(1, step)))


def _tokens(op: BoundSymbol) -> Dimensions:
    (_, hidden, _, extras, by_row, gradients, _), (results, totals) = op.args, op.output
    return dimensions.by_row(op, (hidden, by_row, gradients, results, totals[:1], totals[2 + len(extras) :]))


chunked_rows = Operator(
    "chunked_rows", in_chunks, rules=Rules(_time, _scratch, tokens=_tokens, has_workspace=True, traits=Trait.TAKES_NONE)
)
