"""The ops of `Float8Matmul`: dynamic scales, casts to float8, and the scaled matmul.

A tensor in float8 comes with the `scale` that its values were multiplied by. That has one float32 for each row, or one
for the whole tensor. The formulas are those of torchao's "rowwise" and "tensorwise" recipes.
"""

from typing import NoReturn

import torch
import torch.nn.functional as F
from thunder.core.symbol import BoundSymbol

from tracefit.compat import private
from tracefit.errors import InternalError
from tracefit.executors import grouped
from tracefit.executors.rules import sharding
from tracefit.executors.rules.base import (
    Fusion,
    Rules,
    ShardingRule,
    Sizes,
    Time,
    Trait,
    kernel_time,
    moved_bytes,
    tensors_of,
)
from tracefit.executors.rules.matmul import matmul_time
from tracefit.executors.symbols import Operator

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16  # The kernels need the depth of a matmul, and the width of its result, to be multiples of this.
_LEAST_AMAX, _EXPONENT_BITS = 1e-12, 0x7F800000
_UNFUSED_LAUNCHES = 6


def scale_of(x: torch.Tensor, given: torch.Tensor | None, *, is_rowwise: bool, dtype: torch.dtype) -> torch.Tensor:
    """The scale that takes the largest value of each row, or of the tensor, to the top of `dtype`'s range.

    If `x` is in float8 already, `given` is its scale. A row's scale is a power of two, so casting again by columns
    does not round again: it only loses the values that fall below the range.
    """
    if not x.numel():
        amax = x.new_zeros((*x.shape[:-1], 1) if is_rowwise else (1, 1), dtype=torch.float32)
    else:
        sizes = x.abs() if given is None else x.float().abs() / given
        amax = sizes.amax(-1 if is_rowwise else (0, 1), keepdim=True).float()
    amax, top = amax.clamp(min=_LEAST_AMAX), torch.finfo(dtype).max
    if is_rowwise:
        return ((top / amax).view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return (top / amax.double()).float()  # A compiled division in float32 is not exact.


def cast(
    x: torch.Tensor, scale: torch.Tensor | None, given: torch.Tensor | None, *, dtype: torch.dtype, pads: bool = False
) -> torch.Tensor:
    """`x / given * scale` as a contiguous float8 tensor. If it `pads`, zeros make the rows long enough for a kernel."""
    values, top = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True), torch.finfo(dtype).max
    values = values if given is None else values.div_(given)
    values = values if scale is None else values.mul_(scale).clamp_(-top, top)
    if pads:
        values = F.pad(values, (0, (x.size(-1) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT - x.size(-1)))
    return values.to(dtype)


def multiply(
    left: torch.Tensor,
    right: torch.Tensor,
    left_factor: torch.Tensor,
    right_factor: torch.Tensor,
    ends: torch.Tensor | None,
    *,
    dtype: torch.dtype,
    is_fast: bool,
) -> torch.Tensor:
    """`(left * left_factor) @ (right * right_factor).T`. With `ends`, `right` is a stack with a matrix for each group.

    If it `is_fast`, a GPU does not promote its partial sums to float32 on the way.
    """
    if not (left.numel() and right.numel()):
        return left.new_zeros(len(left), right.size(-2), dtype=dtype)
    if not left.is_cuda:
        if ends is None:
            return _rescaled(torch.mm(left.float(), right.float().T), left_factor, right_factor).to(dtype)
        return grouped.multiply(left.float(), right.float().mul_(right_factor).mT, ends).mul_(left_factor).to(dtype)
    left, right, one, other = map(_aligned, (left, right, left_factor, right_factor))
    if ends is not None:
        return private.scaled_grouped_mm(left, right.mT, one[:, 0], other[..., 0], ends, None, None, dtype, is_fast)
    if dtype is torch.bfloat16 or other.numel() == 1:
        return private.scaled_mm(left, right.T, one, other.view(1, -1), out_dtype=dtype, use_fast_accum=is_fast)
    unit = one.new_ones(())  # The kernels with scales by rows write only bfloat16.
    result = private.scaled_mm(left, right.T, unit, unit, out_dtype=torch.float32, use_fast_accum=is_fast)
    return _rescaled(result, one, other).to(dtype)


def _rescaled(result: torch.Tensor, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Multiply by both factors at once, since a large one alone could overflow."""
    return result.mul_((one * other.T).clamp_(max=torch.finfo(torch.float32).max))


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    is_ready = tensor.is_contiguous() and tensor.storage_offset() * tensor.itemsize % 16 == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def _not_lowered(*_: object, **__: object) -> NoReturn:
    raise InternalError("A float8 matmul has not been lowered.")


def _cast_time(op: BoundSymbol, sizes: Sizes) -> Time:
    moved = moved_bytes(op, sizes) + 8 * sizes.elements(op.args[0]) * (1 + 2 * (op.sym is to_float8.symbol))
    return kernel_time(sizes.profile, moved, launches=_UNFUSED_LAUNCHES)


def _scale_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    copies = sizes.bytes(op.args[0]) if op.args[1] is None else 8 * sizes.elements(op.args[0])
    return copies + 4 * sizes.bytes(op.output) + (not sizes.is_cpu) * (2**16 + copies // 2)


def _cast_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    return sizes.rounded(4 * sizes.elements(op.output)) * (1 + op.kwargs.get("pads", False))


def _scale_sharding(op: BoundSymbol) -> ShardingRule | None:
    rows = *range(op.output.ndim - 1), None
    return (
        ShardingRule([sharding.broadcast(x, rows) for x in tensors_of(op)], [rows]) if op.kwargs["is_rowwise"] else None
    )


def _matmul_sharding(op: BoundSymbol) -> ShardingRule:
    _, right, left_scale, right_scale, ends = op.args
    one, other = (sharding.GROUPED_ROWS, "k"), (None, "n", "k")[-right.ndim :]
    scales = [sharding.broadcast(x, own) for x, own in ((left_scale, one), (right_scale, other)) if x is not None]
    groups = [(sharding.GROUP_ENDS,)] * (ends is not None)
    return ShardingRule([one, other, *scales, *groups], [(sharding.GROUPED_ROWS, "n")], is_matmul=True)


def _matmul_time(op: BoundSymbol, sizes: Sizes) -> Time:
    flops = 2 * sizes.elements(op.output) * sizes.shape(op.args[0])[-1]
    return matmul_time(sizes.profile, flops, moved_bytes(op, sizes), torch.float32 if sizes.is_cpu else E4M3)


def _matmul_scratch(op: BoundSymbol, sizes: Sizes) -> int:
    left, right, one, other, ends = op.args
    wide = sizes.rounded(4 * sizes.elements(op.output))
    if sizes.is_cpu:
        return 4 * (sizes.elements(left) + sizes.elements(right)) + 2 * wide
    is_rescaled = op.output.torch_dtype is not torch.bfloat16 and other is not None and sizes.elements(other) > 1
    tables = 2**16 + 2**10 * (ends is not None and sizes.shape(right)[0])
    return wide * is_rescaled * (4 // op.output.torch_dtype.itemsize) + sizes.bytes(one) + tables


def _still_cast(op: BoundSymbol, sizes: Sizes) -> int:
    """The elements that lowering will cast: those of the operands that are not yet in the kernel's form."""
    return sum(sizes.elements(x) for x in op.args[:2] if x.torch_dtype.itemsize > 1 or not x.is_contiguous())


float8_scale = Operator(
    "float8_scale",
    scale_of,
    rules=Rules(_cast_time, _scale_scratch, fusion=Fusion.REDUCING, sharding=_scale_sharding, traits=Trait.SCALE),
)
to_float8 = Operator(
    "to_float8",
    cast,
    rules=Rules(
        _cast_time,
        _cast_scratch,
        fusion=Fusion.MOVING,
        sharding=lambda op: None if op.kwargs.get("pads") else sharding.elementwise(op),
        traits=Trait.SCALED_CAST,
    ),
)
scaled_mm = Operator(
    "scaled_mm", multiply, rules=Rules(_matmul_time, _matmul_scratch, traits=Trait.FRESH, has_workspace=True)
)
# It takes `left`, `right`, their scales and `ends`. An operand without a scale is not cast yet, and one with a scale
# may be transposed. So tiles can divide it like any matmul, and `lower_float8` then casts what each tile needs.
float8_matmul = Operator(
    "float8_matmul",
    _not_lowered,
    rules=Rules(
        lambda op, sizes: _matmul_time(op, sizes).then(
            kernel_time(sizes.profile, 4 * _still_cast(op, sizes), launches=3)
        ),
        lambda op, sizes: _matmul_scratch(op, sizes) + _still_cast(op, sizes),
        sharding=_matmul_sharding,
        traits=Trait.BILINEAR,
        has_workspace=True,
    ),
)
