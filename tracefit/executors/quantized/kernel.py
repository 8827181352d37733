"""The Triton kernel that unpacks any of the block formats in one pass over memory.

bitsandbytes' kernel needs its codes and its float32 scales in two tensors, and knows only its own formats.
"""

import torch
import triton
import triton.language as tl

_VALUES = 4096  # In one program.


@triton.jit
def _unpack(  # type: ignore[no-untyped-def]
    out,
    packed,
    table,
    count,
    blocks,
    rows,
    width,
    outer_stride,
    row_stride,
    BLOCK: tl.constexpr,
    CODE_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr,
    STEP: tl.constexpr,
):
    index = tl.program_id(0) * STEP + tl.arange(0, STEP)
    is_block, row, column = index < count, index // blocks, index % blocks
    start = packed + (row // rows).to(tl.int64) * outer_stride + (row % rows).to(tl.int64) * row_stride
    start += column * (CODE_BYTES + SCALE_BYTES)

    bits = tl.zeros([STEP], tl.int32)  # Those of the scale as a float32.
    for at in tl.static_range(SCALE_BYTES):
        bits |= tl.load(start + CODE_BYTES + at, is_block, 0).to(tl.int32) << (8 * (4 - SCALE_BYTES + at))
    if SCALE_BYTES == 1:
        bits = tl.maximum((bits >> 1) & 0x7F800000, 1 << 22)

    place = tl.arange(0, BLOCK)[None, :]
    codes = tl.load(start[:, None] + place * CODE_BYTES // BLOCK, is_block[:, None], 0).to(tl.int32)
    if CODE_BYTES < BLOCK:
        codes = tl.where(place % 2 == 0, codes >> 4, codes & 15)
    values = tl.load(table + codes) * bits.to(tl.float32, bitcast=True)[:, None]
    place += column[:, None] * BLOCK
    target = out + row.to(tl.int64)[:, None] * width + place
    tl.store(target, values.to(out.dtype.element_ty), is_block[:, None] & (place < width))


def unpack_into(
    out: torch.Tensor, packed: torch.Tensor, table: torch.Tensor, block: int, code_bytes: int, scale_bytes: int
) -> None:
    """Fill the contiguous `out` from packed rows, which may be a slice of a matrix or of a stack of matrices."""
    stack = packed.flatten(0, -3) if packed.dim() > 2 else packed[None]
    blocks, step = stack.size(2) // (code_bytes + scale_bytes), max(1, _VALUES // block)
    count = stack.size(0) * stack.size(1) * blocks
    sizes = count, blocks, stack.size(1), out.size(-1), stack.stride(0), stack.stride(1)
    with torch.cuda.device(out.device):
        _unpack[(triton.cdiv(count, step),)](out, stack, table, *sizes, block, code_bytes, scale_bytes, step)
