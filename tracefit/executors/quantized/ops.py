"""The ops on packed weights. They take the fields of a `Packing` as keywords."""

import math
from typing import Any

import torch
from thunder.core.symbol import BoundSymbol

from tracefit.executors import grouped
from tracefit.executors.quantized.formats import Packing
from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import Rules, Sizes, Time, kernel_time, moved_bytes
from tracefit.executors.rules.matmul import matmul_time
from tracefit.executors.symbols import Operator

_PIECE_BYTES = {"cpu": 2**22, "cuda": 2**28}  # The most of a stack of experts that is unpacked at once.


def _piece_width(packing: Packing, experts: int, depth: int, width: int, device_type: str) -> int:
    """How many of each expert's `width` output features to unpack at once. It is a multiple of the block."""
    pieces = -(-experts * depth * width * packing.dtype.itemsize // _PIECE_BYTES.get(device_type, _PIECE_BYTES["cpu"]))
    unit = max(packing.block, 8)
    return min(width, -(-width // (max(1, pieces) * unit)) * unit)


def multiply_packed(
    rows: torch.Tensor, packed: torch.Tensor, ends: torch.Tensor, *, is_transposed: bool, **fields: Any
) -> torch.Tensor:
    """A grouped matmul by the stored rows of a stack, or by their transpose, with only a piece unpacked at a time.

    A piece has some output features of all experts. Whole experts would need the host to know where their rows start.
    """
    packing = Packing(**fields)
    width = packed.size(1) if is_transposed else packing.width
    step = _piece_width(packing, len(packed), rows.size(1), width, rows.device.type)

    def piece(start: int) -> torch.Tensor:
        if is_transposed:
            stack = packing.unpack_rows(packed[:, start : start + step]).mT
        else:
            first, last = (-(-each // packing.block) * packing.block_bytes for each in (start, start + step))
            stack = packing._replace(width=min(step, width - start)).unpack_rows(packed[:, :, first:last])
        return grouped.multiply(rows, stack.to(rows.dtype), ends)

    if step == width:
        return piece(0)
    result = rows.new_empty(len(rows), width)
    for start in range(0, width, step):
        result[:, start : start + step] = piece(start)
    return result


def packed_cost(packing: Packing, stack: tuple[int, int, int], rows: int, dtype: torch.dtype, sizes: Sizes) -> Any:
    """The time and the scratch bytes of `multiply_packed`, for a `stack` of (experts, depth, width)."""
    experts, depth, width = stack
    step = _piece_width(packing, *stack, sizes.profile.type)
    pieces, values = -(-width // step), experts * depth * step
    unpacked = values * (packing.dtype.itemsize + dtype.itemsize * (dtype != packing.dtype))
    result = rows * step * dtype.itemsize
    moved = values * dtype.itemsize + rows * depth * dtype.itemsize + result
    stored = values * packing.block_bytes / packing.block
    time = matmul_time(sizes.profile, 2 * rows * depth * step, moved, dtype)
    time = time.then(kernel_time(sizes.profile, stored + unpacked + 2 * result * (pieces > 1), launches=6))
    scratch = max(
        packing.scratch_bytes(values, sizes.profile.type),
        grouped.scratch_for(rows, (experts, depth, step), dtype, sizes),
    )
    return Time(0, 0).then(time, pieces), sizes.rounded(unpacked) + sizes.rounded(result) * (pieces > 1) + scratch


def _matmul_cost(op: BoundSymbol, sizes: Sizes) -> Any:
    (rows, depth), packing = sizes.shape(op.args[0]), Packing(*map(op.kwargs.get, Packing._fields))
    return packed_cost(packing, (op.args[1].shape[0], depth, op.output.shape[1]), rows, op.output.torch_dtype, sizes)


dequantize = Operator(
    "dequantize",
    lambda packed, **fields: Packing(**fields).unpack(packed),
    rules=Rules(
        lambda op, sizes: kernel_time(sizes.profile, moved_bytes(op, sizes), launches=12 if sizes.is_cpu else 4),
        lambda op, sizes: Packing(**op.kwargs).scratch_bytes(math.prod(op.output.shape), sizes.profile.type),
    ),
)
packed_grouped_mm = Operator(
    "packed_grouped_mm",
    multiply_packed,
    rules=Rules(
        lambda op, sizes: _matmul_cost(op, sizes)[0],
        lambda op, sizes: _matmul_cost(op, sizes)[1],
        sharding=sharding.matmul("m_,___,e->m_"),
        has_workspace=True,
    ),
)
