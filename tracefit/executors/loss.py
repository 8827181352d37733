"""An output projection and its cross entropy, a few rows at a time.

Each chunk costs three products: for its logits, and from their gradient for those of the input and of the weight.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.compat.allocator import cpu_widens_products
from tracefit.executors.cross_entropy import CrossEntropy, Recipe, Targets, slice_rows, summed_dtype
from tracefit.executors.rules.base import Rules, Sizes, Time, kernel_time
from tracefit.executors.rules.dimensions import by_row
from tracefit.executors.rules.products import product_time
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag

Gradients = list[torch.Tensor | None]
Exchange = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
_GPU_ROWS = 2048  # With fewer, adding to the weight's gradient takes longer than the product.
_GPU_CHOICES = (4096, 2048, 1024, 512, 256, 128)
_SCALED_PARTS = 16


class Chunking(NamedTuple):
    """The planner's choice. The weight's gradient is summed over the chunks in float32, unless it is made `by_classes`.

    Then a second pass makes the logits again, a few classes of all rows at a time, and each product is a finished part
    of the gradient in the weight's own dtype. A single chunk needs no second pass.
    """

    most_rows: int | None = None
    by_classes: bool = False

    def rows_for(self, rows: int, width: int, is_cpu: bool) -> int:
        if is_cpu:
            return max(1, min(self.most_rows or _cpu_rows(width), -(-rows // 4)))
        count = max(1, -(-rows // (self.most_rows or _GPU_ROWS)))
        return max(8, -(-rows // (8 * count)) * 8)


def _cpu_rows(width: int) -> int:
    return max(width // 2, 32)


def _classes_for(classes: int, parts: int) -> int:
    return min(classes, -(-classes // (parts * 64)) * 64)


def spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _sums_in_place(dtype: torch.dtype, is_cpu: bool) -> bool:
    """Only a GPU can add a half-precision product to a float32 sum. A CPU makes it in eighths, and adds each."""
    return dtype.itemsize >= 4 or not is_cpu


def add_product(total: torch.Tensor, hidden: torch.Tensor, gradient: torch.Tensor, is_first: bool) -> None:
    """`total += hidden.T @ gradient`, computed in the order in which `total` lies."""
    left, right = hidden.T, gradient
    if not total.is_contiguous():
        total, left, right = total.T, gradient.T, hidden
    if total.dtype == gradient.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif _sums_in_place(gradient.dtype, gradient.is_cpu):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if is_first else 1, out=total)
    else:
        for part in spans(len(total), _classes_for(len(total), 8)):
            (torch.Tensor.copy_ if is_first else torch.Tensor.add_)(total[part], left[part] @ right)


def in_chunks(
    recipe: Recipe,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    extras: Sequence[torch.Tensor],
    target: torch.Tensor,
    class_weights: torch.Tensor | None,
    wanted: Sequence[bool],
    row_gradients: torch.Tensor | None,
    first: int = 0,
    classes: int | None = None,
    exchange: Exchange | None = None,
    *,
    most_rows: int | None = None,
    by_classes: bool = False,
    is_fused: bool = False,
) -> tuple[torch.Tensor, Gradients]:
    """Each row's loss, and the `wanted` gradients of their sum for `hidden`, `weight` and the `extras`.

    A bias is the first of the extras. The gradients that all chunks add to are at least float32. If `weight` has only
    some of the `classes`, from `first` on, `exchange` turns the statistics of these into those of all.
    """
    (rows, width), own = hidden.shape, weight.size(1)
    step = Chunking(most_rows).rows_for(rows, width, hidden.is_cpu)
    everything = Targets.of(recipe, target, class_weights, row_gradients, classes or own)
    targets, entropy = everything.for_classes(slice(first, first + own)), CrossEntropy(recipe, wanted[2:], is_fused)
    of_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
    blank = torch.empty_like if rows else torch.zeros_like
    of_weight = blank(weight, dtype=weight.dtype if by_classes else summed_dtype(weight.dtype)) if wanted[1] else None
    of_extras = [
        torch.zeros_like(x, dtype=summed_dtype(x.dtype)) if w else None for x, w in zip(extras, wanted[2:], strict=True)
    ]
    has_second_pass = of_weight is not None and by_classes and rows > step

    def project(hidden: torch.Tensor, weight: torch.Tensor, extras: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.addmm(extras[0], hidden, weight) if recipe.has_bias else torch.mm(hidden, weight)

    def run(part: slice) -> tuple[torch.Tensor, torch.Tensor]:
        chunk, inputs, its = project(hidden[part], weight, extras), hidden[part], targets.for_rows(part)
        if exchange is None and any(wanted):
            normalisers, linear, *sums = entropy.both(chunk, its, extras)
        else:
            normalisers, linear = entropy.statistics(chunk, its, extras)
            normalisers, linear = (normalisers, linear) if exchange is None else exchange(normalisers, linear)
            sums = entropy.gradient(chunk, its, extras, normalisers) if any(wanted) else []
        if of_hidden is not None:
            torch.mm(chunk, weight.T, out=of_hidden[part])
        if of_weight is not None and not has_second_pass:
            add_product(of_weight, inputs, chunk, is_first=part.start == 0)
        for total, each in zip((each for each in of_extras if each is not None), sums, strict=True):
            total.add_(each)
        return normalisers, linear

    normalisers, linear = hidden.new_empty((2, rows), dtype=summed_dtype(recipe.dtype))
    for part in spans(rows, step):
        normalisers[part], linear[part] = run(part)
    if of_weight is not None and has_second_pass:
        again = CrossEntropy(recipe, [False] * len(extras), is_fused, has_any_classes=True)
        for part in spans(own, _classes_for(own, -(-rows // step))):
            its = [each[part] if each.numel() > 1 else each for each in extras]
            chunk = project(hidden, weight[:, part], its)
            again.gradient(chunk, targets.for_classes(part), its, normalisers)
            torch.mm(hidden.T, chunk, out=of_weight[:, part])
            del chunk
    return everything.losses(normalisers, linear).to(recipe.dtype), [of_hidden, of_weight, *of_extras]


class Shape(NamedTuple):
    rows: int
    width: int
    classes: int
    step: int
    has_second_pass: bool


def shape_of(op: BoundSymbol, sizes: Sizes) -> Shape:
    (rows, width), classes = sizes.shape(op.args[1]), sizes.shape(op.args[2])[1]
    step = Chunking(op.kwargs.get("most_rows")).rows_for(rows, width, sizes.is_cpu)
    return Shape(rows, width, classes, min(step, rows), op.kwargs.get("by_classes", False) and rows > step)


def products_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    (_, width, classes, step, _), dtype = shape_of(op, sizes), op.args[1].torch_dtype
    beside = 4 * step * width * (sizes.is_cpu and dtype.itemsize < 4)  # Its products are summed in float32.
    if sizes.is_cpu and cpu_widens_products(dtype):
        beside = max(beside, 4 * step * classes)
    if op.args[6][1] and not _sums_in_place(dtype, sizes.is_cpu):
        # The part of the product, and its float32 copies in the kernel and in the sum.
        part = max(_classes_for(classes, 8) * width, _classes_for(width, 8) * classes * op.args[2].is_contiguous())
        beside = max(beside, (dtype.itemsize + 4) * part)
    return beside


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """A chunk of logits, what the cross entropy needs beside it, and a few numbers for each row and each class."""
    (recipe, hidden), wanted = op.args[:2], op.args[6]
    rows, _, classes, step, has_second_pass = shape_of(op, sizes)
    narrow, wide = hidden.torch_dtype.itemsize, summed_dtype(recipe.dtype).itemsize
    chunks = [(step, classes), *[(rows, _classes_for(classes, -(-rows // max(1, step))))] * has_second_pass]
    if op.kwargs.get("is_fused"):
        beside = max(n * k for n, k in chunks) * wide * recipe.stored_when_fused(any(wanted[2:]), sizes.is_cpu)
    else:
        beside = max(slice_rows(n, k) * k for n, k in chunks) * wide * recipe.temporaries(narrow < wide)
    beside = max(beside, products_scratch(op, sizes))
    vectors = sum(sizes.rounded(count * wide) for count in (*[rows] * 14, *[classes] * (2 + 2 * len(op.args[3]))))
    return sizes.rounded(max(n * k for n, k in chunks) * narrow) + beside + vectors


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    dtype, wanted, profile = op.args[1].torch_dtype, op.args[6], sizes.profile
    rows, width, classes, step, has_second_pass = shape_of(op, sizes)
    logits, weight = step * classes * dtype.itemsize, width * classes * dtype.itemsize
    is_summed = wanted[1] and not op.kwargs.get("by_classes")

    def product(moved: float) -> Time:
        return product_time(profile, 2 * step * width * classes, logits + moved, dtype, classes % 8 == 0)

    passes = (3 if any(wanted) else 1) + 2 * has_second_pass
    if op.kwargs.get("is_fused"):
        entropy = kernel_time(profile, 1.2 * passes * logits, launches=6)
    else:
        entropy = kernel_time(profile, 6 * passes * step * classes * 4, launches=15 * step / slice_rows(step, classes))
    chunk = entropy.then(product(weight), 1 + wanted[0] + has_second_pass + (wanted[1] and not is_summed))
    chunk = chunk.then(product(2 * width * classes * summed_dtype(dtype).itemsize), is_summed)
    return kernel_time(profile, 0, launches=15).then(chunk, -(-rows // max(1, step)))


def chunkings_for(op: BoundSymbol, is_cpu: bool) -> list[Chunking]:
    """Ranks that share the classes exchange numbers for each chunk, so they must all keep the usual rows."""
    width, is_shared = op.args[1].shape[1], Tag.EFFECT in op.tags
    rows = [None] if is_shared else [-(-_cpu_rows(width) // n) for n in (1, 2, 4)] if is_cpu else _GPU_CHOICES
    is_narrow = op.args[2].torch_dtype is torch.bfloat16  # float16 could overflow unscaled.
    can_be_narrow = op.args[6][1] and is_narrow and isinstance(op.args[0], Recipe)
    return [Chunking(each, by_classes) for by_classes in (False, True)[: 1 + can_be_narrow] for each in rows]


def _scale(gradient: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """A factor with a dimension keeps its precision. A CPU then widens its operands, so it gets a part at a time."""
    for part in gradient.as_strided([gradient.numel()], [1]).chunk(_SCALED_PARTS):
        torch.mul(part, factor.reshape(1), out=part)
    return gradient


def _scale_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    is_widened = sizes.is_cpu and op.args[0].torch_dtype != op.args[1].torch_dtype
    return is_widened * 8 * -(-sizes.elements(op.args[0]) // _SCALED_PARTS)


scale_gradient = Operator(
    "scale_gradient",
    _scale,
    [Tag.VIEW, Tag.OVERWRITES],
    rules=Rules(lambda op, x: kernel_time(x.profile, 4 * x.bytes(op.args[0]), launches=_SCALED_PARTS), _scale_scratch),
)
RULES = Rules(
    _time,
    _scratch,
    tokens=lambda op: by_row(op, (op.args[1], op.args[4], op.args[7], op.output[0], op.output[1][0])),
    has_workspace=True,
)
chunked_loss = Operator("chunked_cross_entropy", in_chunks, rules=RULES)
