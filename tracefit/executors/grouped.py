"""A grouped matmul for any dtype and layout, and the ops that let one run on a range of its rows."""

import itertools

import torch
import torch.nn.functional as F
from thunder.core.symbol import BoundSymbol

from tracefit.executors.rules import matmul
from tracefit.executors.rules.base import Sizes
from tracefit.executors.symbols import Operator
from tracefit.ir import Tag

_ALIGNMENT = 8  # In elements. A GPU's kernel needs rows that are multiples of 16 bytes.


def multiply(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiply each group of rows by its matrix in a stack, or give the stack of the groups' products of two matrices.

    The result is contiguous, and that of a group without rows is zero.
    """
    if left.is_cuda and left.dtype is torch.bfloat16 and left.numel() and right.numel():
        if right.dim() == 3:
            (depth, width), stack = right.shape[1:], right if right.mT.is_contiguous() else right.contiguous()
            result = torch.ops.aten._grouped_mm(_aligned(left), _aligned(stack, depth, width), ends)
            return result[:, :width].contiguous()
        result = torch.ops.aten._grouped_mm(_aligned(left.T).T, _aligned(right), ends)
        return _zero_empty_groups(result[:, : len(left), : right.size(1)].contiguous(), ends)
    groups = [*itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))]
    if right.dim() == 3:
        result = left.new_zeros(len(left), right.size(2))
        for rows, matrix in zip(groups, right, strict=True):
            torch.mm(left[rows], matrix, out=result[rows]) if rows.start < rows.stop else None
    else:
        result = left.new_zeros(len(groups), len(left), right.size(1))
        for rows, matrix in zip(groups, result, strict=True):
            torch.mm(left[:, rows], right[rows], out=matrix) if rows.start < rows.stop else None
    return result


def _aligned(tensor: torch.Tensor, *lengths: int) -> torch.Tensor:
    """The tensor with zeros appended to its last dimensions, which have these `lengths`, or else to the very last."""
    pads = [x for length in reversed(lengths or tensor.shape[-1:]) for x in (0, -length % _ALIGNMENT)]
    tensor = F.pad(tensor, pads) if any(pads) else tensor
    return tensor if lengths else tensor.contiguous()


def _zero_empty_groups(term: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Zero, in place, the result of each group that has no rows.

    Most groups have no row in the range, and some GPUs' grouped kernels leave the sum over no rows unwritten.
    """
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    return term.masked_fill_(is_empty.view(-1, *[1] * (term.ndim - 1)), 0)


def scratch_for(rows: int, stack: tuple[int, int, int], dtype: torch.dtype, sizes: Sizes) -> int:
    """The scratch bytes of `multiply` on dense operands, where the stack has the shape (groups, depth, width)."""
    groups, depth, width = stack
    if sizes.is_cpu or dtype is not torch.bfloat16:
        return 2**10 + 4 * max(rows * width, depth * width) * (sizes.is_cpu and dtype.itemsize < 4)
    long, wide = (-(-each // _ALIGNMENT) * _ALIGNMENT for each in (depth, width))
    padded = rows * (long * (long != depth) + wide * (wide != width)) + groups * long * wide
    return 2**10 * groups + 2**16 + padded * dtype.itemsize * ((long, wide) != (depth, width))


def _scratch(op: BoundSymbol, sizes: Sizes) -> int:
    left, right, _ = op.args
    if right.ndim == 3:
        rows, stack = sizes.shape(left)[0], sizes.shape(right)
        copied = sizes.bytes(left) * (not left.is_contiguous()) + sizes.bytes(right) * (not right.is_contiguous())
    else:
        rows, stack = sizes.shape(right)[0], sizes.shape(op.output)
        copied = sizes.bytes(left) * (left.strides[0] != 1) + sizes.bytes(right) * (not right.is_contiguous())
    is_transposed = right.ndim == 3 and right.is_dense() and right.memory_order() == [0, 2, 1]
    return (
        scratch_for(rows, (stack[0], stack[1], stack[2]), left.torch_dtype, sizes)
        + copied
        - is_transposed * sizes.bytes(right)
    )


grouped_mm = Operator("grouped_mm", multiply, rules=matmul.RULES["_grouped_mm"].but(scratch=_scratch))
ends_within = Operator("ends_within_rows", lambda ends, start, rows: (ends - start).clamp_(0, rows))
zero_empty_groups = Operator("zero_empty_groups", _zero_empty_groups, [Tag.VIEW, Tag.OVERWRITES])
