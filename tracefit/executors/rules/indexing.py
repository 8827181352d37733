"""The rules of the ops that look rows up, add to them, or sort them."""

from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import (
    Rules,
    Sizes,
    Time,
    Trait,
    kernel_time,
    moved_bytes,
    tensors_of,
    two_temporaries,
)
from tracefit.executors.rules.elementwise import contiguous_copies
from tracefit.ir import Tensor

_MOST_UNSORTED = 3072  # For more indices, a GPU sorts them and sums each run of ten rows in float32.
SORTING_BYTES = 64  # For each key.


def _lookup_time(op: BoundSymbol, sizes: Sizes) -> Time:
    written = sum(map(sizes.bytes, op.flat_proxy_outs))
    return kernel_time(sizes.profile, written + sum(min(sizes.bytes(each), written) for each in tensors_of(op)))


def _index_copies(op: BoundSymbol, sizes: Sizes) -> int:
    """The bytes of the indices' copies: a GPU's kernel may take each broadcast to the result, and contiguous."""
    indices = [each for each in tensors_of(op)[1:] if not each.torch_dtype.is_floating_point]
    if sizes.is_cpu or (len(indices) == 1 and indices[0].is_contiguous()):
        return 0
    broadcast = 1
    for dim in range(1, 1 + max((each.ndim for each in indices), default=0)):
        broadcast *= max(sizes.shape(each)[-dim] for each in indices if each.ndim >= dim)
    return len(indices) * sizes.rounded(8 * broadcast)


def row_sums_bytes(indices: int, table: Tensor, sizes: Sizes) -> int:
    """The bytes that summing an embedding's gradient over this many `indices` needs beside its result."""
    rows, width = sizes.shape(table)
    if sizes.is_cpu or indices <= _MOST_UNSORTED:
        return 0
    return (indices // 10 + min(indices, rows)) * 4 * width + SORTING_BYTES * indices + 2**16


def _embedding_backward_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    return contiguous_copies(op, sizes) + row_sums_bytes(sizes.elements(op.args[1]), op.output, sizes)


def _sorting_time(op: BoundSymbol, sizes: Sizes) -> Time:
    largest = max(map(sizes.bytes, tensors_of(op)))
    return kernel_time(sizes.profile, moved_bytes(op, sizes) + 4 * largest, launches=10)


def _sort_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    return (16 if sizes.is_cpu else SORTING_BYTES) * sizes.elements(op.args[0]) + (not sizes.is_cpu) * 2**16


def _index_put_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """The scratch bytes of `index_put`. To accumulate, a GPU sorts the indices."""
    positions = _index_copies(op, sizes) // 8 + max(
        sizes.elements(each) for each in tensors_of(op)[1:-1] or [op.output]
    )
    return 2 * max(map(sizes.bytes, tensors_of(op))) + (not sizes.is_cpu) * (SORTING_BYTES * positions + 2**16)


RULES = {
    "embedding index": Rules(_lookup_time, _index_copies, sharding=sharding.lookup),
    "index_select": Rules(_lookup_time, sharding=sharding.index_select),
    "gather": Rules(_lookup_time, sharding=sharding.along),
    "nll_loss_forward": Rules(_lookup_time, sharding=sharding.nll_loss),
    "nll_loss2d_forward nll_loss2d_backward": Rules(scratch=two_temporaries, sharding=sharding.nll_loss),
    "topk": Rules(scratch=two_temporaries, sharding=sharding.along),
    "argmax argmin max.dim min.dim": Rules(scratch=two_temporaries, sharding=sharding.dropping),
    "index_add": Rules(sharding=sharding.along),
    "index_copy flip": Rules(scratch=two_temporaries, sharding=sharding.along),
    "scatter scatter_add": Rules(sharding=sharding.along),
    "max_pool2d_with_indices": Rules(),
    "max_pool2d_with_indices_backward": Rules(scratch=contiguous_copies),
    "embedding_dense_backward": Rules(
        _sorting_time, _embedding_backward_scratch, sharding=sharding.lookup_backward, traits=Trait.UNTILED
    ),
    "index_put": Rules(_sorting_time, _index_put_scratch),
    "sort": Rules(_sorting_time, _sort_scratch, sharding=sharding.along),
}
