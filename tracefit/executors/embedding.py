"""Adding an embedding's gradient in place to that of an output head which shares its weight."""

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules.base import Rules, Sizes, Time, kernel_time
from tracefit.executors.rules.elementwise import contiguous_copies
from tracefit.executors.rules.indexing import SORTING_BYTES, row_sums_bytes
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag

_dense_gradient = torch.ops.aten.embedding_dense_backward.default


def _add(
    total: torch.Tensor, gradient: torch.Tensor, indices: torch.Tensor, rows: int, padding: int, by_frequency: bool
) -> torch.Tensor:
    """Add an embedding's gradient to `total`, and compute only the rows that were looked up.

    Each row is added once, beside zeros, so any order gives the same sum.
    """
    if not 0 < indices.numel() < rows:
        return total.add_(_dense_gradient(gradient, indices, rows, padding, by_frequency))
    ordered = indices.flatten().sort().values
    sums = _dense_gradient(gradient, torch.searchsorted(ordered, indices.contiguous()), len(ordered), -1, by_frequency)
    if padding >= 0:
        sums.masked_fill_((ordered == padding)[:, None], 0)
    return total.index_add_(0, ordered, sums)


def _sums_bytes(op: BoundSymbol, sizes: Sizes) -> int:
    return min(sizes.bytes(op.args[0]), sizes.bytes(op.args[1]))


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    indices = sizes.elements(op.args[2])
    sums = row_sums_bytes(indices, op.output, sizes) + _sums_bytes(op, sizes)
    return sums + contiguous_copies(op, sizes) + SORTING_BYTES * indices


def _time(op: BoundSymbol, sizes: Sizes) -> Time:
    return kernel_time(sizes.profile, 5 * sizes.bytes(op.args[1]) + 6 * _sums_bytes(op, sizes), launches=20)


add_embedding_gradient = Operator(
    "add_embedding_gradient", _add, [Tag.VIEW, Tag.OVERWRITES], rules=Rules(_time, _scratch)
)
