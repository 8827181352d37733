"""The Triton kernel of `grouped_addmm`. Each program takes one tile of one group's rows."""

import torch
import triton
import triton.language as tl

_ROWS, _COLUMNS = 64, 128


@triton.jit
def _add_product(  # type: ignore[no-untyped-def]
    out,
    base,
    rows,
    stack,
    ends,
    alpha,
    groups,
    rank,
    width,
    GROUPS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    index = tl.arange(0, GROUPS)
    end = tl.load(ends + index, index < groups, 0).to(tl.int32)
    start = tl.load(ends + index - 1, (index > 0) & (index < groups), 0).to(tl.int32)
    tiles = (end - start + ROWS - 1) // ROWS
    tile = tl.program_id(0) - (tl.cumsum(tiles, 0) - tiles)  # Counted from each group's first.
    is_own = (tile >= 0) & (tile < tiles)  # True for one group, or for none in the programs that are left over.
    group = tl.sum(tl.where(is_own, index, 0), 0).to(tl.int64)
    row = tl.sum(tl.where(is_own, start + tile * ROWS, 0), 0) + tl.arange(0, ROWS)[:, None]
    is_row = row < tl.sum(tl.where(is_own, end, 0), 0)

    row, inner = row.to(tl.int64), tl.arange(0, RANK)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    left = tl.load(rows + row * rank + inner[None, :], is_row & (inner[None, :] < rank), 0.0)
    right = tl.load(
        stack + (group * rank + inner[:, None]) * width + column, (inner[:, None] < rank) & (column < width), 0.0
    )
    place, is_there = row * width + column, is_row & (column < width)
    # TF32 holds any 16-bit float exactly, and Triton's interpreter cannot multiply bfloat16.
    product = tl.dot(left.to(tl.float32), right.to(tl.float32))
    total = tl.load(base + place, is_there, 0.0).to(tl.float32) + alpha * product
    tl.store(out + place, total.to(out.dtype.element_ty), is_there)


def add_product(
    base: torch.Tensor, rows: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor, alpha: float
) -> torch.Tensor:
    """`base` plus `alpha` times the grouped matmul, for contiguous tensors. Rows in no group are not written."""
    out, (groups, rank, width) = torch.empty_like(base), stack.shape
    grid = triton.cdiv(len(base), _ROWS) + groups, triton.cdiv(width, _COLUMNS)
    blocks = triton.next_power_of_2(groups), max(16, triton.next_power_of_2(rank)), _ROWS, _COLUMNS
    with torch.cuda.device(out.device):
        _add_product[grid](out, base, rows, stack, ends, float(alpha), groups, rank, width, *blocks)
    return out
