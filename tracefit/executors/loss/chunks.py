"""The `chunked_loss` op: an output head's matmul and a formula of its logits, run a few rows at a time.

Each chunk costs up to three matmuls: one for its logits, and two for the gradients of the input and of the weight.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.allocator import cpu_widens_matmuls
from tracefit.executors.loss.formula import Formula, Request, Tensors, spans, summed_dtype
from tracefit.executors.meter import Meter
from tracefit.executors.rules.base import Factors, Rules, ShardingRule, Sizes, Time, Trait, kernel_time, tensors_of
from tracefit.executors.rules.matmul import matmul_time
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag, Tensor
from tracefit.trees import leaves_in

Gradients = list[torch.Tensor | None]
_GPU_ROWS = 2048  # With fewer, adding to the weight's gradient takes longer than the matmul.
_GPU_CHOICES = (4096, 2048, 1024, 512, 256, 128)


class LossArguments(NamedTuple):
    """The op's arguments, as tensors or as proxies. It returns the formula's values, and the `wanted` gradients.

    `wanted` has a flag for `hidden`, `weight`, each of the `extras` and each of `by_row`. The gradients that all chunks
    add to are at least float32.
    """

    formula: Formula
    hidden: Any
    weight: Any
    extras: Sequence[Any]
    by_row: Sequence[Any]
    gradients: Sequence[Any]  # Those of the formula's results. Empty if only the values are asked for.
    wanted: Sequence[bool]


class Chunking(NamedTuple):
    """The planner's choice for one loss op: the most rows of a chunk, and how to compute the weight's gradient.

    That gradient is summed over the chunks, unless it is made `by_columns`. Then a second pass recomputes the logits, a
    few columns of all rows at a time, and each matmul gives a finished part of the gradient in the weight's own dtype.
    A single chunk needs no second pass.
    """

    most_rows: int | None = None
    by_columns: bool = False

    def rows_for(self, rows: int, width: int, is_cpu: bool) -> int:
        """The number of rows in each chunk, for a `hidden` of the shape [rows, width]."""
        if is_cpu:
            return max(1, min(self.most_rows or _cpu_rows(width), -(-rows // 4)))
        count = max(1, -(-rows // (self.most_rows or _GPU_ROWS)))
        return max(8, -(-rows // (8 * count)) * 8)


def chunkings_for(op: BoundSymbol, is_cpu: bool) -> list[Chunking]:
    """The chunkings among which the planner may choose for this op.

    Ranks that shard the vocabulary exchange numbers for each chunk, so they all keep the default size.
    """
    call, is_shared = LossArguments(*op.args[:7]), Tag.EFFECT in op.tags
    cpu_choices = [-(-_cpu_rows(call.hidden.shape[1]) // n) for n in (1, 2, 4)]
    # A further head's logits lie beside each chunk, and its matmul leaves larger chunks little to gain.
    gpu_choices = [each for each in _GPU_CHOICES if each <= _GPU_ROWS or not call.formula.other_inputs()]
    rows = [None] if is_shared else cpu_choices if is_cpu else gpu_choices
    is_narrow = call.weight.torch_dtype is torch.bfloat16  # float16 could overflow unscaled.
    can_be_narrow = call.wanted[1] and is_narrow and call.formula.is_by_columns
    return [Chunking(each, by_columns) for by_columns in (False, True)[: 1 + can_be_narrow] for each in rows]


def in_chunks(
    *args: Any,
    most_rows: int | None = None,
    by_columns: bool = False,
    is_fused: bool = False,
    exchange: Callable[..., Tensors] | None = None,
    only: Callable[[], torch.Tensor | None] | None = None,
) -> tuple[Tensors, Gradients]:
    """Run the op on its `LossArguments`. With a part of the vocabulary, `exchange` completes each chunk's values.

    `only` may give the indices of the rows that count. The others get zeros.
    """
    formula, hidden, weight, extras, by_row, gradients, wanted = args
    (rows, width), request, first_by_row = hidden.shape, formula.request(extras, gradients, wanted), 2 + len(extras)
    step, gradients = Chunking(most_rows).rows_for(rows, width, hidden.is_cpu), [x for x in gradients if x is not None]
    columns, index = _columns_for(weight.size(1), -(-rows // step)), only and only()
    count = rows if index is None else len(index)
    totals: list[Any] = [None] * len(wanted)
    for at, each in enumerate((hidden, weight, *extras, *by_row)):
        if wanted[at] and not 0 < at < first_by_row:
            totals[at] = (each.new_empty if index is None else each.new_zeros)(each.shape)
        elif wanted[at]:
            dtype = each.dtype if at == 1 and by_columns else summed_dtype(each.dtype)
            totals[at] = (torch.empty_like if at == 1 and count else torch.zeros_like)(each, dtype=dtype)
    has_second_pass, values = wanted[1] and by_columns and count > step, list[Tensors]()

    def project(hidden: torch.Tensor, weight: torch.Tensor, extras: Tensors) -> torch.Tensor:
        return torch.addmm(extras[0], hidden, weight) if formula.has_bias else torch.mm(hidden, weight)

    def run(span: slice) -> None:
        part: Any = span if index is None else index[span]
        inputs, *own = (each[part] for each in (hidden, *by_row, *gradients))
        chunk, own = project(inputs, weight, extras), [*extras, *own]
        if exchange is None:
            made = formula(request, is_fused, chunk, *own)
        else:
            made = exchange(*formula(request._replace(given=(), wanted=()), is_fused, chunk, *own))
            made = [*made, *(formula(request._replace(values=0), is_fused, chunk, *own, made[0]) if gradients else ())]
        values.append(made[: request.values])
        for at, each in zip((2 + at for at, x in enumerate(request.wanted) if x), made[request.values :], strict=True):
            totals[at].add_(each) if at < first_by_row else totals[at].__setitem__(part, each.to(totals[at].dtype))
        if formula.has_bias and wanted[2]:
            totals[2].add_(chunk.sum(0, dtype=totals[2].dtype))
        if wanted[1] and not has_second_pass:
            _add_matmul(totals[1], inputs, chunk, is_first=span.start == 0)
        if wanted[0] and index is None:
            torch.mm(chunk, weight.T, out=totals[0][part])
        elif wanted[0]:  # The copy of the rows has served, and takes their gradient.
            totals[0].index_copy_(0, part, torch.mm(chunk, weight.T, out=inputs))

    for span in [*spans(count, step)] or [slice(0, 0)]:
        run(span)
    results = [torch.cat(each) for each in zip(*values, strict=True)]
    if has_second_pass:
        second_pass = Request(len(extras), (False,) * len(request.wanted), request.given, 0, has_any_columns=True)
        inputs, *others = (each if index is None else each[index] for each in (hidden, *by_row, *gradients))
        for span in spans(weight.size(1), columns):
            own = [each[span] if each.numel() > 1 else each for each in extras]
            chunk = project(inputs, weight[:, span], own)
            formula(second_pass, is_fused, chunk, *own, *formula.from_column(others, span.start), results[0])
            torch.mm(inputs.T, chunk, out=totals[1][:, span])
            del chunk
    return [x if index is None else x.new_zeros(rows, *x.shape[1:]).index_copy_(0, index, x) for x in results], totals


def _cpu_rows(width: int) -> int:
    return max(width // 2, 32)


def _columns_for(columns: int, parts: int) -> int:
    return min(columns, -(-columns // (max(1, parts) * 64)) * 64)


def _sums_in_place(dtype: torch.dtype, is_cpu: bool) -> bool:
    """Whether a matmul in this dtype can add straight to its sum.

    Only a GPU can add a half-precision matmul to a float32 sum. A CPU computes it in eighths, and adds each.
    """
    return dtype.itemsize >= 4 or not is_cpu


def _add_matmul(total: torch.Tensor, hidden: torch.Tensor, gradient: torch.Tensor, is_first: bool) -> None:
    """Compute `total += hidden.T @ gradient`, in the memory order of `total`. The first call overwrites it."""
    left, right = hidden.T, gradient
    if not total.is_contiguous():
        total, left, right = total.T, gradient.T, hidden
    if total.dtype == gradient.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif _sums_in_place(gradient.dtype, gradient.is_cpu):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if is_first else 1, out=total)
    else:
        for part in spans(len(total), _columns_for(len(total), 8)):
            (torch.Tensor.copy_ if is_first else torch.Tensor.add_)(total[part], left[part] @ right)


class Shape(NamedTuple):
    """The sizes of a loss op in one call: `hidden` is [rows, width], and each chunk of logits [step, columns]."""

    rows: int
    width: int
    columns: int
    step: int
    has_second_pass: bool

    @staticmethod
    def of(op: BoundSymbol, sizes: Sizes) -> "Shape":
        """The op's sizes in this call, given the `Chunking` in its keyword arguments."""
        (rows, width), columns = sizes.shape(op.args[1]), sizes.shape(op.args[2])[1]
        step = Chunking(op.kwargs.get("most_rows")).rows_for(rows, width, sizes.is_cpu)
        return Shape(rows, width, columns, max(1, min(step, rows)), op.kwargs.get("by_columns", False) and rows > step)


def _one_slice(op: BoundSymbol, sizes: Sizes) -> tuple[int, Meter]:
    """The number of rows in a slice, and the unfused formula's measured cost for it. Fused, it stores no more."""
    (formula, hidden, _, extras, by_row, gradients, wanted), shape = op.args[:7], Shape.of(op, sizes)
    rows = formula.slice_rows(shape.step, shape.columns, op.kwargs.get("is_fused", False))
    blanks = [((rows, shape.columns), hidden.torch_dtype), *((tuple(sizes.shape(x)), x.torch_dtype) for x in extras)]
    blanks += (((rows, sizes.shape(x)[1]), x.torch_dtype) for x in (*by_row, *gradients) if x is not None)
    return rows, formula.metered(formula.request(extras, gradients, wanted), tuple(blanks))


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """The bytes of a chunk of logits, of the formula's or the matmuls' buffers, and of a few vectors."""
    call, (rows, width, columns, step, has_second_pass) = LossArguments(*op.args[:7]), Shape.of(op, sizes)
    dtype, largest = (
        call.hidden.torch_dtype,
        max(step * columns, has_second_pass * rows * _columns_for(columns, -(-rows // step))),
    )
    wide, sums_columns = summed_dtype(dtype).itemsize, any(call.wanted[2:])
    if op.kwargs.get("is_fused") and call.formula.is_by_columns:  # On a CPU, Inductor repeats no costly function.
        beside = largest * wide * (sums_columns + 2 * ((sizes.is_cpu or sums_columns) and call.formula.adjusts))
    else:
        count, meter = _one_slice(op, sizes)
        beside = (meter.peak + 2 * sizes.rounded(count * columns * wide)) * largest // max(1, step * columns)
    if sizes.is_cpu and dtype.itemsize < 4:  # Its matmuls are summed in float32.
        beside = max(beside, 4 * step * width, 4 * step * columns * cpu_widens_matmuls(dtype))
        part = max(_columns_for(columns, 8) * width, _columns_for(width, 8) * columns * call.weight.is_contiguous())
        beside = max(beside, call.wanted[1] * (dtype.itemsize + 4) * part)
    vectors = sum(sizes.rounded(each * wide) for each in (*[rows] * 8, *[columns] * 2 * len(call.extras)))
    if "only" in op.kwargs:  # A copy of the rows that count, and of their vectors.
        vectors += sizes.rounded((rows if has_second_pass else step) * (width * dtype.itemsize + 8 * len(call.by_row)))
    return sizes.rounded(largest * dtype.itemsize) + beside + vectors


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    call, (rows, width, columns, step, has_second_pass) = LossArguments(*op.args[:7]), Shape.of(op, sizes)
    dtype, wanted, profile = call.hidden.torch_dtype, call.wanted, sizes.profile
    logits, is_summed = step * columns * dtype.itemsize, wanted[1] and not op.kwargs.get("by_columns")

    def matmul(bytes_per_weight: int) -> Time:
        moved = logits + width * columns * bytes_per_weight
        return matmul_time(profile, 2 * step * width * columns, moved, dtype, columns % 8 == 0)

    if op.kwargs.get("is_fused"):
        passes = (1 if call.formula.is_by_columns else 2) + 2 * any(wanted) + 2 * has_second_pass
        launches = 6 if call.formula.is_by_columns else 8 * step / call.formula.slice_rows(step, columns, True)
        formula = kernel_time(profile, 1.2 * passes * logits, launches=launches)
    else:
        count, meter = _one_slice(op, sizes)
        slices = step / count * (1 + has_second_pass)
        formula = kernel_time(profile, meter.moved * slices, launches=meter.ops * slices)
    chunk = formula.then(matmul(dtype.itemsize), 1 + wanted[0] + has_second_pass + (wanted[1] and not is_summed))
    depth = sum(sizes.shape(call.by_row[at])[1] for at in call.formula.other_inputs())
    chunk = chunk.then(matmul(dtype.itemsize), (1 + has_second_pass) * depth / max(1, width))
    chunk = chunk.then(matmul(2 * summed_dtype(dtype).itemsize), is_summed)
    return kernel_time(profile, 0, launches=5).then(chunk, -(-rows // step))


def _by_rows(op: BoundSymbol) -> ShardingRule | None:
    if "only" in op.kwargs:  # Those indices are of all rows.
        return None
    call, (values, totals) = LossArguments(*op.args[:7]), op.output
    with_rows = call.hidden, call.by_row, call.gradients, values, totals[:1], totals[2 + len(call.extras) :]
    names = {each.name for each in leaves_in(Tensor, with_rows)}

    def factors(tensor: Tensor) -> Factors:
        return tuple("row" if dim == 0 and tensor.name in names else None for dim in range(tensor.ndim))

    return ShardingRule([*map(factors, tensors_of(op))], [*map(factors, op.flat_proxy_outs)])


RULES = Rules(_time, _scratch, sharding=_by_rows, has_workspace=True, traits=Trait.TAKES_NONE | Trait.UNTILED)
chunked_loss = Operator("chunked_loss", in_chunks, rules=RULES)
