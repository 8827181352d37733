"""The rules of sums, and of the ops that normalise rows or channels."""

import math
from collections.abc import Callable

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import (
    Fusion,
    Rules,
    Sizes,
    Time,
    Trait,
    kernel_time,
    moved_bytes,
    tensors_of,
    two_temporaries,
)
from tracefit.executors.rules.elementwise import contiguous_copies, promoted_copies

_PARTIAL_BYTES = 512  # For each result of a GPU's sum, and each block that adds to it.
_RESIDENT_BYTES = 132 * 16 * 128 * _PARTIAL_BYTES  # The partial sums of as many blocks as an H100 runs at once.
_LONG_ROW = 12_000  # Beyond these elements a row does not stay on the chip, and a softmax reads it again.


def _partial_sums(op: BoundSymbol, sizes: Sizes) -> int:
    """The bytes of a reduction's partial sums.

    A GPU splits a long sum among blocks. Down columns, each thread has a partial sum in memory.
    """
    source, results = op.args[0], max(1, sizes.elements(op.flat_proxy_outs[0]))
    elements, dims = sizes.elements(source), (*op.args, None)[1]
    if sizes.is_cpu or elements < 256 * results:
        return 0
    innermost = [dim for dim in range(source.ndim) if source.strides[dim] == 1 and source.shape[dim] > 1]
    dims = [dims] if isinstance(dims, int) else dims if isinstance(dims, list) and dims else range(source.ndim)
    if {dim % source.ndim for dim in dims}.issuperset(innermost or [None]):
        return 2**16 + elements // 2**10
    return min(8 * elements, max(_RESIDENT_BYTES, elements // 2) + _PARTIAL_BYTES * results) + results + 2**10


def _sum_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    source = op.args[0]
    is_cast = source.torch_dtype != op.output.torch_dtype and not source.torch_dtype.is_floating_point
    cast = sizes.rounded(sizes.elements(source) * op.output.torch_dtype.itemsize) * (is_cast and not sizes.is_cpu)
    return promoted_copies(op, sizes) + cast + _partial_sums(op, sizes)


def _mean_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    return promoted_copies(op, sizes, least_width=4) + _partial_sums(op, sizes)


def _scan_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    if sizes.is_cpu:
        return promoted_copies(op, sizes)
    is_copied = op.args[0].torch_dtype != op.output.torch_dtype or not op.args[0].is_contiguous()
    return is_copied * sizes.bytes(op.output) + sizes.bytes(op.output) // 256 + 2**11


def _softmax_time(op: BoundSymbol, sizes: Sizes) -> Time:
    dim = next(each for each in op.args if isinstance(each, int))
    is_long = not sizes.is_cpu and op.output.ndim and sizes.shape(op.output)[dim] > _LONG_ROW
    rereads = 3 - len(tensors_of(op))  # Forward for the sum and for the result, and backward for the result.
    return kernel_time(sizes.profile, moved_bytes(op, sizes) + is_long * rereads * sizes.bytes(op.args[0]))


def _in_passes(count: float, launches: float) -> Callable[[BoundSymbol, Sizes], Time]:
    return lambda op, sizes: kernel_time(sizes.profile, count * moved_bytes(op, sizes), launches=launches)


def _softmax_backward_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """The scratch bytes of a softmax's backward. On a GPU it first multiplies the gradient by the result."""
    return contiguous_copies(op, sizes) + (not sizes.is_cpu) * sizes.bytes(op.args[0])


def _safe_softmax_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """The bytes of the masks that mark the infinite scores, and the rows that have no other score."""
    elements = sizes.elements(op.args[0])
    return elements if sizes.is_cpu else elements + elements // max(1, sizes.shape(op.args[0])[op.args[1]]) + 2**11


def _norm_sums_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    """The scratch bytes of a norm's backward pass.

    Each thread of a CPU, or each block of a GPU with very many rows, sums the gradients of weight and bias.
    """
    width = math.prod(op.args[2]) if all(isinstance(each, int) for each in op.args[2]) else 0
    rows = sizes.elements(op.args[0]) // max(1, width)
    parts = torch.get_num_threads() if sizes.is_cpu else (rows > 2**16) * rows // 32
    return contiguous_copies(op, sizes) + 8 * width * parts


_OVER = Rules(sharding=sharding.dropping)
_ROWS = Rules(scratch=contiguous_copies, fusion=Fusion.ROWWISE, sharding=sharding.along)

RULES = {
    "sum": _OVER.but(Trait.LINEAR, scratch=_sum_scratch, fusion=Fusion.REDUCING),
    "mean": _OVER.but(scratch=_mean_scratch, fusion=Fusion.REDUCING),
    "amax amin any all": _OVER.but(scratch=_partial_sums),
    "var logsumexp linalg_vector_norm": _OVER.but(scratch=two_temporaries),
    "cumsum": Rules(scratch=_scan_scratch, sharding=sharding.along),
    "_softmax _log_softmax _log_softmax_backward_data": _ROWS.but(time=_softmax_time),
    "_softmax_backward_data": _ROWS.but(time=_in_passes(2, 2), scratch=_softmax_backward_scratch),
    "_safe_softmax": _ROWS.but(time=_in_passes(3.3, 5), scratch=_safe_softmax_scratch),
    "native_layer_norm _fused_rms_norm": _ROWS,
    "native_layer_norm_backward _fused_rms_norm_backward": _ROWS.but(time=_in_passes(2, 2), scratch=_norm_sums_scratch),
    "native_group_norm native_group_norm_backward": Rules(_in_passes(2, 3), contiguous_copies),
    "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training": Rules(_in_passes(2, 3)),
    "cudnn_batch_norm cudnn_batch_norm_backward": Rules(_in_passes(2.3, 3), traits=Trait.INERT_INTEGERS),
    "native_batch_norm_backward": Rules(_in_passes(2, 3), lambda op, sizes: sizes.bytes(op.args[0])),
}
